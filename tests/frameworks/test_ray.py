# needs: ray[data] redis requests
"""A turn, its budgets and `--total` reach Ray's workers: on this machine, on a standing cluster, and on another."""

import tempfile
from pathlib import Path

import pytest
from budget_redis import RedisServer, until
from cli_apps import app, of_kind, spans_in
from engine_apps import ONLY_HERE, drive, serving

START = """
import ray
OPTIONS = dict(_node_ip_address="127.0.0.1", logging_level="ERROR")

def start():
    return ray.init(
        address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20, **OPTIONS
    )
"""
WORK = """
import asyncio, spanledger.asgi
from ray.util.queue import Queue
task = ray.remote(ask)

def tasks(label, count=3):
    return ray.get([task.remote(label) for _ in range(count)])

@ray.remote(num_cpus=0)
class Actor:
    def ask(self, label):
        return ask(label)
    def each(self, label):
        yield ask(label)
        yield ask(label)
    def keywords(self, **keywords):
        return sorted(keywords)
"""
JOIN = "ray.init(address=os.environ['CLUSTER'], **OPTIONS)"
STOP_AT_FOUR = ("--budget", "model_calls=4", "--on-exhausted", "stop")


@pytest.fixture(scope="module")
def offline():
    """The settings that keep Ray on loopback. The folder has a short path, as it holds sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata servers who they are, even with its usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its address by way of a public DNS server.
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
            "RAY_raylet_start_wait_time_s": "120",
        }


@pytest.fixture(scope="module")
def redis_with_password():
    with RedisServer() as server:
        server.client.config_set("requirepass", "open-sesame")
        yield server.url.replace("//", "//:open-sesame@")


@pytest.fixture(scope="module")
def cluster(offline, tmp_path_factory):
    """A standing cluster with a detached actor that is not traced. Its value is a driver's environment."""
    directory = tmp_path_factory.mktemp("cluster")
    source = """
        import os, time
        address = start().address_info["gcs_address"]

        @ray.remote(num_cpus=0)
        class Stranger:
            def keywords(self, **keywords):
                yield sorted(keywords)

        stranger = Stranger.options(name="stranger", namespace="theirs", lifetime="detached").remote()
        with open("address", "w") as file:
            file.write(address)
        time.sleep(3600)
    """
    address = directory / "address"
    with serving(directory, *app(directory, START, source), env=offline):
        yield offline | {"CLUSTER": until(lambda: address.exists() and address.read_text())}


@pytest.fixture(scope="module")
def local(offline, tmp_path_factory):
    """One run on a cluster that the driver starts, inside a turn, and the spans that it has left."""
    directory = tmp_path_factory.mktemp("local")
    source = """
        @ray.remote(num_cpus=0)
        class AsyncActor:
            def __init__(self):
                self.both = asyncio.Barrier(2)
            async def ask(self, label):
                await self.both.wait()
                return await asyncio.to_thread(ask, label)
            async def each(self, label):
                yield ask(label)
                yield ask(label)

        @ray.remote(num_cpus=0)
        def nested(label):
            return [ask(label), *tasks(label, 2)]

        @ray.remote
        def no_arguments():
            return ask("bare")

        @ray.remote(max_retries=0)
        def dies(label):
            ask(label)
            spanledger.flush()
            os._exit(1)

        def until_refused(label):
            try:
                while True:
                    ray.get(ray.remote(post).remote(label))
            except spanledger.BudgetExhausted as error:
                return error.dimension

        def killed(label):
            ray.wait([dies.remote(label)])

        def data(label, count=3):
            rows = ray.data.range(count)
            return len(rows.map(lambda row: {"answer": ask(label)}).take_all())

        @ray.remote(num_cpus=0)
        class Consumer:
            def __init__(self, jobs):
                self.jobs = jobs
            def serve(self):
                while label := self.jobs.get():
                    ask(label)

        def consume(label):
            jobs = Queue()
            jobs.put_nowait_batch(["another's job", None])
            consumer = Consumer.remote(jobs)
            ray.get(consumer.serve.remote())

        def in_a_request(label):
            async def web_app(scope, receive, send):
                tasks(label, 2)
            middleware = spanledger.asgi.BudgetMiddleware(web_app, attributes=lambda scope: {"tenant.id": label})
            asyncio.run(middleware({"type": "http", "headers": []}, None, None))

        def create(label):
            global actor, async_actor
            start()
            actor = Actor.remote()
            async_actor = AsyncActor.remote()
            return ray.get(actor.keywords.remote(colour="red"))

        in_turn("starter", create)
        in_turn("tasks", tasks)
        in_turn("bare", lambda label: ray.get(no_arguments.remote()))
        in_turn("nested", lambda label: ray.get(nested.remote(label)))
        at_once(lambda label: ray.get([actor.ask.remote(label) for _ in range(3)]), "acme", "zenith")
        at_once(lambda label: ray.get([async_actor.ask.remote(label) for _ in range(3)]), "async 1", "async 2")
        in_turn("generator", lambda label: ray.get(list(actor.each.remote(label))))
        in_turn("async generator", lambda label: ray.get(list(async_actor.each.remote(label))))
        ray.get(actor.ask.remote("nobody"))
        in_turn("capped", lambda label: tasks(label, 8))
        in_turn("raised", until_refused)
        in_turn("data", data)
        in_a_loop("loop", lambda label: [tasks(label, 1), data(label, 1)])
        in_turn("consumer", consume)
        in_a_request("request")
        in_turn("killed", killed)
        ray.kill(actor)
        ray.kill(async_actor)
    """
    out = directory / "out.jsonl"
    options = ("--out", out, *STOP_AT_FOUR)
    run = drive(
        directory, START, WORK, source, options=options, env=offline | {"SPANLEDGER_SPAN_ATTRIBUTES": "tenant.id"}
    )
    return run, spans_in(out)


@pytest.mark.parametrize(
    ("name", "calls"),
    {
        **dict.fromkeys(("tasks", "nested", "data", "acme", "zenith", "async 1", "async 2"), 3),
        "generator": 2,
        "async generator": 2,
        "bare": 1,
    }.items(),
)
def test_a_turn_has_the_calls_of_its_own_tasks_and_no_others(local, name, calls):
    run, spans = local
    assert run.turn(name) == (calls, True, calls)
    assert len([span for span in of_kind(spans, "model_call") if span.get("tenant.id") == name]) == calls


def test_the_turn_that_starts_the_cluster_and_its_actors_is_billed_for_nothing_later(local):
    run, spans = local
    assert run.turn("starter") == (0, True, 0)
    assert run.told["starter"]["result"] == ["colour"]
    assert not [span for span in of_kind(spans, "model_call") if span.get("tenant.id") == "starter"]


def test_parallel_tasks_share_one_allowance_and_a_swallowed_refusal_shows(local):
    run, _ = local
    assert run.turn("capped") == (4, True, 4)
    assert run.told["capped"]["outcome"] == "incomplete"


def test_a_refusal_crosses_with_its_fields(local):
    run, _ = local
    assert (run.told["raised"]["result"], run.billed["raised"]) == ("model_calls", 4)


def test_a_hand_written_loop_has_its_tasks_calls(local):
    run, spans = local
    (loop,) = [span for span in of_kind(spans, "turn") if "tenant.id" not in span]
    assert loop["total.model_calls"] == run.billed["loop"] == 4


def test_a_web_request_with_only_a_tenant_gives_that_to_its_tasks(local):
    _, spans = local
    assert len([span for span in of_kind(spans, "model_call") if span.get("tenant.id") == "request"]) == 2


def test_an_actor_that_serves_a_queue_bills_nobody_and_its_starter_is_not_exact(local):
    run, _ = local
    assert (run.turn("consumer"), run.billed["another's job"]) == ((0, False, 0), 1)


def test_a_worker_that_dies_leaves_its_turn_not_exact(local):
    run, _ = local
    assert run.turn("killed") == (1, False, 1)


def test_every_call_reaches_the_metrics_although_the_workers_are_killed(local):
    run, _ = local
    assert run.metered == run.billed.total()


def test_a_standing_cluster_needs_only_the_command_and_keeps_the_apps_hooks(cluster, tmp_path):
    hook = "def add(runtime_env):\n    return {**runtime_env, 'env_vars': {'FROM_HOOK': 'env'}}"
    (tmp_path / "hooks.py").write_text(hook)
    source = """
        import shlex
        BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "child"}]}
        CHILD = f"import requests; requests.post('{URL}/chat/completions', json={BODY})"

        def set_up():
            os.environ["FROM_SETUP"] = "setup"

        ray.init(address=os.environ["CLUSTER"], runtime_env={"worker_process_setup_hook": set_up}, **OPTIONS)
        hooks = ray.remote(lambda: [os.environ["FROM_HOOK"], os.environ["FROM_SETUP"]])
        stranger = ray.get_actor("stranger", namespace="theirs")
        in_turn("hooks", lambda label: ray.get(hooks.remote()))
        in_turn("stranger", lambda label: ray.get(list(stranger.keywords.remote(colour="red"))))

        class Asker:
            def __call__(self, row):
                return {"answer": ask("first")}

        in_turn("first", lambda label: ray.data.range(3).map(Asker, concurrency=1, num_cpus=0.5).take_all())
        child = ray.remote(lambda: os.system(f"{sys.executable} -c {shlex.quote(CHILD)}"))
        ray.get(child.remote())
        in_turn("second", tasks)
    """
    env = cluster | {"RAY_RUNTIME_ENV_HOOK": "hooks.add"}
    run = drive(tmp_path, START, WORK, source, options=("--total", "model_calls=5"), env=env)

    assert (run.told["hooks"]["result"], run.turn("hooks")) == (["env", "setup"], (0, True, 0))
    assert run.told["stranger"]["result"] == [["colour"]]
    assert run.told["stranger"]["handoff_gaps"] == ["unacknowledged"]
    assert (run.turn("first"), run.turn("second")) == ((3, True, 3), (1, True, 1))
    assert run.billed["child"] == 1
    assert (run.code, run.metered) == (3, 5)
    assert "for 5 model calls" in run.err


@pytest.mark.parametrize("way", ["opentelemetry-instrument", "instrument"])
def test_the_other_ways_of_starting_reach_a_standing_cluster(cluster, tmp_path, way):
    first = "spanledger.instrument()" if way == "instrument" else ""
    env = cluster | {"SPANLEDGER_BUDGET": "model_calls=2", "SPANLEDGER_ON_EXHAUSTED": "stop"}
    run = drive(tmp_path, START, WORK, first, JOIN, "in_turn('capped', tasks)", way=way, env=env)
    assert run.turn("capped") == (2, True, 2)


def test_with_redis_the_caps_hold_on_another_machine_and_the_job_holds_no_secret(
    cluster, redis_with_password, tmp_path
):
    (tmp_path / "own.toml").write_text(f"""
        store = {{ url = "{redis_with_password}" }}
        budget = [{{ name = "each", per = "tenant.id", model_calls = 2, action = "stop" }}]
    """)
    # The workers' own URL stands for one that the cluster's machines have in their environment.
    source = f"""
        own_url = {{"SPANLEDGER_STORE_URL": {redis_with_password!r}}}
        actor = Actor.options(runtime_env={{"env_vars": own_url}}).remote()
        for name in ("first", "second"):
            in_turn(name, lambda label: ray.get([actor.ask.remote(label) for _ in range(3)]))
        tell("job", ray.get_runtime_context().get_runtime_env_string())
    """
    options = ("--config", f"{ONLY_HERE}/own.toml", "--total", "model_calls=3")
    env = cluster | {"TMPDIR": f"{ONLY_HERE}/tmp", "OTEL_EXPORTER_OTLP_HEADERS": "key=hush"}
    run = drive(tmp_path, START, WORK, JOIN, source, options=options, env=env)

    assert (run.turn("first"), run.turn("second")) == ((2, True, 2), (1, True, 1))
    assert (run.code, run.metered) == (3, 3)
    assert "_SPANLEDGER_DRIVER" in run.told["job"]
    assert "sesame" not in run.told["job"]
    assert "hush" not in run.told["job"]


def test_without_redis_another_machine_is_said_to_be_uncapped_and_its_turn_is_not_exact(cluster, tmp_path):
    source = """
        import time
        in_turn("far", tasks)
        time.sleep(3)  # Ray relays a worker's output some time later.
    """
    env = cluster | {"TMPDIR": f"{ONLY_HERE}/tmp"}
    run = drive(tmp_path, START, WORK, JOIN, source, options=("--total", "model_calls=1"), env=env)

    assert run.turn("far") == (0, False, 3)
    assert "--total is not in force on this machine" in run.err
    assert run.metered == 3
