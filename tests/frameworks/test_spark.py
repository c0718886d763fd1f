# needs: pyspark redis requests
"""A turn, its budgets and `--total` reach Spark's Python workers, on this machine and another. This needs Java 17."""

import sys
from pathlib import Path

import pyspark
import pytest
from budget_redis import RedisServer, free_port, until
from cli_apps import of_kind, spans_in
from engine_apps import ONLY_HERE, drive, serving

START = """
from pyspark.sql import SparkSession
from pyspark.sql.functions import lit, udf

def start(master):
    global spark
    options = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.executor.memory": "512m",
        "spark.sql.execution.pythonUDF.arrow.enabled": "false",
    }
    spark = SparkSession.builder.master(master).config(map=options).getOrCreate()

def rdd(label, count=3):
    return spark.sparkContext.parallelize([label] * count, 2).map(ask).collect()
"""


def offline(directory, host="127.0.0.1"):
    """Return the settings that keep Spark on loopback, and its files in `directory`."""
    return {
        "HOME": directory,
        "SPARK_LOCAL_IP": host,
        "SPARK_LOCAL_HOSTNAME": host,
        "SPARK_LOCAL_DIRS": directory,
        "PYSPARK_PYTHON": sys.executable,
    }


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """One run in local mode, which is started inside a turn, and the spans that it has left."""
    directory = tmp_path_factory.mktemp("local")
    source = """
        ask_udf = udf(ask)

        def frame(label):
            return spark.range(0, 3, 1, 2).select(ask_udf(lit(label)))

        def fails(label):
            try:
                spark.sparkContext.parallelize([label], 1).map(lambda label: ask(label) / 0).collect()
            except Exception as error:
                return "TypeError" in str(error)

        def build(label):
            global built
            built = spark.sparkContext.parallelize(["runner"] * 2, 2).map(ask)

        in_turn("starter", lambda label: start("local[2]"))
        in_turn("first", rdd)
        in_turn("second", rdd)
        rdd("nobody")
        at_once(rdd, "acme", "zenith")
        in_turn("udf", lambda label: len(frame(label).collect()))
        in_turn("write", lambda label: frame(label).write.json("written"))
        in_turn("builder", build)
        in_turn("runner", lambda label: built.count())
        in_turn("capped", lambda label: rdd(label, 8))
        in_turn("fails", fails)
        in_a_loop("loop", lambda label: rdd(label, 2))
        spark.stop()
    """
    out = directory / "out.jsonl"
    options = ("--out", out, "--budget", "model_calls=4", "--on-exhausted", "stop")
    env = offline(directory) | {"SPANLEDGER_SPAN_ATTRIBUTES": "tenant.id"}
    return drive(directory, START, source, options=options, env=env), spans_in(out)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The URL of a standing cluster, whose one worker has another address on loopback than its drivers."""
    directory = tmp_path_factory.mktemp("cluster")
    spark_class = Path(pyspark.__file__).parent / "bin/spark-class"
    port = free_port()
    url = f"spark://127.0.0.1:{port}"
    # These two cannot turn their web pages off, which are on loopback too.
    master = ("org.apache.spark.deploy.master.Master", "--host", "127.0.0.1", "--port", port, "--webui-port", 0)
    worker = ("org.apache.spark.deploy.worker.Worker", "--cores", 2, "--work-dir", directory, "--webui-port", 0, url)
    env = {"SPARK_HOME": spark_class.parents[1], "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
    with (
        serving(directory, spark_class, *master, env=env | offline(directory)),
        serving(directory, spark_class, *worker, env=env | offline(directory, "127.0.0.2")),
    ):
        until(lambda: "Successfully registered with master" in (directory / "cluster.log").read_text())
        yield url


@pytest.mark.parametrize(
    ("name", "calls"),
    {
        **dict.fromkeys(("first", "second", "acme", "zenith", "udf", "write"), 3),
        "runner": 2,
        "builder": 0,
        "starter": 0,
    }.items(),
)
def test_a_turn_has_the_calls_of_its_own_actions_and_no_others(local, name, calls):
    run, spans = local
    assert run.turn(name) == (calls, True, calls)
    assert len([span for span in of_kind(spans, "model_call") if span.get("tenant.id") == name]) == calls


def test_parallel_tasks_share_one_allowance_and_a_swallowed_refusal_shows(local):
    run, _ = local
    assert run.turn("capped") == (4, True, 4)
    assert run.told["capped"]["outcome"] == "incomplete"


def test_a_task_that_fails_raises_as_before_and_its_calls_count(local):
    run, _ = local
    assert (run.told["fails"]["result"], run.turn("fails")) == (True, (1, True, 1))


def test_a_hand_written_loop_has_its_tasks_calls(local):
    run, spans = local
    (loop,) = [span for span in of_kind(spans, "turn") if "tenant.id" not in span]
    assert loop["total.model_calls"] == run.billed["loop"] == 4


def test_every_call_reaches_the_metrics_although_the_workers_are_killed(local):
    run, _ = local
    assert run.metered == run.billed.total()


def test_instrument_reaches_the_workers_of_a_session_that_was_started_before_it(tmp_path):
    source = """
        start("local[2]")
        spanledger.instrument(budgets=[spanledger.Budget(model_calls=2, action="stop")])
        in_turn("capped", rdd)
    """
    run = drive(tmp_path, START, source, way="instrument", env=offline(tmp_path))
    assert run.turn("capped") == (2, True, 2)


def test_opentelemetry_instrument_reaches_the_workers(tmp_path):
    env = offline(tmp_path) | {"SPANLEDGER_BUDGET": "model_calls=2", "SPANLEDGER_ON_EXHAUSTED": "stop"}
    run = drive(tmp_path, START, "start('local[2]')\nin_turn('capped', rdd)", way="opentelemetry-instrument", env=env)
    assert run.turn("capped") == (2, True, 2)


def test_with_redis_the_caps_hold_on_another_machine(cluster, tmp_path):
    source = f"""
        start({cluster!r})
        in_turn("first", rdd)
        in_turn("second", rdd)
    """
    with RedisServer() as redis:
        (tmp_path / "own.toml").write_text(f"""
            store = {{ url = "{redis.url}" }}
            budget = [{{ name = "each", per = "tenant.id", model_calls = 2, action = "stop" }}]
        """)
        options = ("--config", f"{ONLY_HERE}/own.toml", "--total", "model_calls=3")
        run = drive(tmp_path, START, source, options=options, env=offline(tmp_path) | {"TMPDIR": f"{ONLY_HERE}/tmp"})

    assert (run.turn("first"), run.turn("second")) == ((2, True, 2), (1, True, 1))
    assert (run.code, run.metered) == (3, 3)
    assert "not in force" not in run.err


def test_without_redis_another_machine_is_said_to_be_uncapped_and_its_turn_is_not_exact(cluster, tmp_path):
    env = offline(tmp_path) | {"TMPDIR": f"{ONLY_HERE}/tmp"}
    source = f"start({cluster!r})\nin_turn('far', rdd)"
    run = drive(tmp_path, START, source, options=("--total", "model_calls=1"), env=env)

    assert run.turn("far") == (0, False, 3)
    assert "Spark has workers on other machines, and --total is not in force there" in run.err
    assert run.metered == 3
