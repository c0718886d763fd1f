"""The shipped files, as the programs' own checkers read them."""

import re

import pytest
from stack_programs import compose_services, output_of

OVERLAYS = (
    "collector-tail-sampling.yaml",
    "collector-budget-keys.yaml",
    "collector-archive.yaml",
    "collector-clickhouse.yaml",
)


def test_the_rules_pass_their_promtool_tests():
    assert "SUCCESS" in output_of("promtool", "test", "rules", "rules.test.yaml")


def test_compose_publishes_the_documented_ports_on_loopback_alone():
    published = {
        (name, port["host_ip"], int(port["published"]), port["target"])
        for name, service in compose_services().items()
        for port in service["ports"]
    }
    expected = [("collector", 4317), ("collector", 4318), ("jaeger", 16686), ("prometheus", 9090)]
    assert published == {(name, "127.0.0.1", port, port) for name, port in [*expected, ("alertmanager", 9093)]}


def test_compose_pins_every_image_and_the_collector_that_is_tested():
    tags = {name: service["image"].partition(":")[2] for name, service in compose_services().items()}
    assert all(re.fullmatch(r"v?\d+\.\d+\.\d+", tag) for tag in tags.values()), tags
    assert output_of("otelcol", "--version").split()[-1] == tags["collector"]


@pytest.mark.parametrize("overlays", [(), *zip(OVERLAYS), OVERLAYS, OVERLAYS[::-1]], ids="+".join)
def test_the_collector_accepts_each_choice_of_files(overlays):
    command = compose_services(*overlays)["collector"]["command"]
    assert command == [f"--config={name}" for name in ("collector.yaml", *overlays)]
    output_of("otelcol", "validate", *command)
