"""The settings that say where alerts go."""

import pytest
from alert_receiver import SECRET

import spanledger
from spanledger._cli.main import main
from spanledger._config.loading import load

URL = f"https://127.0.0.1:1/{SECRET}"


def test_an_argument_comes_before_the_variable_and_that_before_the_file(tmp_path):
    (tmp_path / "own.toml").write_text(f'[alerts]\nwebhook = "{URL}/file"')
    in_file = {"SPANLEDGER_CONFIG": str(tmp_path / "own.toml")}
    in_both = in_file | {"SPANLEDGER_ALERT_WEBHOOK": f' "{URL}/variable"\n'}
    loaded = [load(in_file), load(in_both), load(in_both, alert_webhook=f"{URL}/argument")]
    assert [settings.alert_webhook for settings, _ in loaded] == [f"{URL}/file", f"{URL}/variable", f"{URL}/argument"]


@pytest.mark.parametrize("url", ["a.example/{}", "file:///{}", "https://a:{}/", "https://a/{} b", "https://[{}"])
def test_a_bad_url_is_named_without_being_shown_and_refuses_no_call(url):
    settings, (problem,) = load({"SPANLEDGER_ALERT_WEBHOOK": url.format(SECRET)})
    assert problem.startswith("SPANLEDGER_ALERT_WEBHOOK: not an HTTP or HTTPS URL")
    assert SECRET not in problem
    assert settings.budget_problems == ()


@pytest.mark.parametrize(
    ("text", "words"), [(f'alerts = "{URL}"', "expected a table"), (f'[alerts]\nweb_hook = "{URL}"', "mean 'webhook'")]
)
def test_a_misplaced_url_is_not_shown(tmp_path, text, words):
    (tmp_path / "own.toml").write_text(text)
    _, (problem,) = load({}, config=tmp_path / "own.toml")
    assert words in problem
    assert SECRET not in problem


@pytest.mark.parametrize(
    ("given", "words"), [(URL, "not str. For a URL, use alert_webhook"), (lambda: 1, "one argument")]
)
def test_on_budget_must_be_a_function_of_one_argument(given, words):
    with pytest.raises(ValueError, match=f"on_budget.*{words}"):
        spanledger.instrument(on_budget=given)


def test_check_shows_the_shares_the_webhook_and_the_headers_but_not_the_url(tmp_path, capsys):
    (tmp_path / "own.toml").write_text(f"""
        budget = {{ tokens = 9, warn_at = [0.5, 0.8] }}
        alerts = {{ webhook = "{URL}" }}
        web = {{ headers = {{ "tenant.id" = "x-tenant" }} }}
    """)
    assert main(["check", "--config", str(tmp_path / "own.toml")]) == 0
    shown = "".join(capsys.readouterr())
    for words in ("warns at 50% and 80%", "posted to the webhook", "tenant.id: from the header x-tenant"):
        assert words in shown
    assert SECRET not in shown
