"""One contract for every target, against real servers."""

import json
import socket
import ssl
from contextlib import closing

import pytest

from policyloop.store import (
    PROCESS_DIED,
    Store,
    StoreError,
    check,
    check_target,
    deliver_now,
    delivery,
    targets,
    triage,
    urls,
)
from policyloop.store.targets.rabbitmq import Target as RabbitMQTarget
from tests.dlq.letters import awkward_letter, eventually, lapse, make_letter, python, save_live
from tests.support.postgres import free_port


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """What is tested is what arrives, and a busy machine is slow."""
    monkeypatch.setattr(targets, "LAST_RESORT", 120)
    monkeypatch.setattr(delivery, "MAX_BACKOFF", 1)


def delivered(store):
    eventually(lambda: not triage.undelivered(store))


def test_a_letter_arrives_exactly_and_under_its_id(local, target):
    letter = awkward_letter()
    check_target(target.url)
    local.put(letter, target.url)
    delivered(local)
    assert json.dumps(target.arrived()) == json.dumps({letter["id"]: letter})


@pytest.mark.parametrize("url", ["sqlite:copies.db", "sqlite:///copies.db", "${COPIES}"])
def test_a_relative_file_starts_from_the_folder_in_which_the_store_was_made(tmp_path, monkeypatch, url):
    monkeypatch.setenv("COPIES", "sqlite:copies.db")
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", "state")
    monkeypatch.chdir(tmp_path)
    with closing(Store()) as store:
        (tmp_path / "later").mkdir()
        monkeypatch.chdir("later")
        store.put(letter := make_letter(), url)
        delivered(store)
    assert list((tmp_path / "later").iterdir()) == []
    with closing(Store(tmp_path / "copies.db")) as copies:
        assert copies.get(letter["id"]) == letter


def test_thirty_megabytes_arrive_whole_or_as_a_reference(local, target):
    letter, after = awkward_letter(30_000_000), make_letter()
    local.put(letter, target.url)
    local.put(after, target.url)
    delivered(local)
    arrived = target.arrived()
    assert arrived[after["id"]] == after
    if target.is_queue:
        summary = arrived[letter["id"]]
        assert (summary["rule"], summary["body_in_store"]) == (letter["rule"], True)
        assert local.get(summary["id"]) == letter
        with pytest.raises(ValueError, match="only the summary"):
            check(summary)
    else:
        assert arrived[letter["id"]] == letter


def test_a_target_that_is_down_gets_its_letters_later(local, target, dlq):
    letters = [make_letter() for _ in range(3)]
    target.stop()
    try:
        for letter in letters:
            local.put(letter, target.url)
        eventually(lambda: any(one.delivery_error for one in triage.find(local, triage.Filter())))
        assert dlq.json("flush", "--url", target.url, code=1)["waiting"] == 3
        with pytest.raises(StoreError, match="cannot deliver"):
            deliver_now(make_letter(), target.url)
    finally:
        target.start()
    delivered(local)
    assert target.arrived() == {letter["id"]: letter for letter in letters}


def test_a_run_that_ends_while_its_lapsed_checkpoint_is_sent_still_arrives(local, target, monkeypatch):
    saved, lease = make_letter(rule=PROCESS_DIED), local.lease(600)
    final, load = make_letter(id=saved["id"], created_at=saved["created_at"] + 1), delivery.load

    def finish_meanwhile(*arguments):
        monkeypatch.setattr(delivery, "load", load)
        read = load(*arguments)
        lease.finish(final, target.url)
        return read

    monkeypatch.setattr(delivery, "load", finish_meanwhile)
    save_live(lease, saved["id"], target.url, created_at=saved["created_at"])
    lapse(local)
    eventually(lambda: target.arrived() == {final["id"]: final})


def test_the_last_resort_needs_no_store(target):
    letter = awkward_letter()
    deliver_now(letter, target.url)
    assert target.arrived() == {letter["id"]: letter}


@pytest.mark.parametrize("kind", ["rabbitmq", "sqs"])
def test_the_last_resort_never_refers_to_a_store_that_lacks_the_letter(make_target, kind):
    target = make_target(kind)
    with pytest.raises(StoreError):
        deliver_now(awkward_letter(5_000_000), target.url)
    assert not target.arrived()


@pytest.mark.parametrize(
    "start", ["put()", "multiprocessing.get_context('fork').Process(target=put).start()"], ids=["main", "worker"]
)
def test_a_process_delivers_before_it_exits(target, start):
    program = f"""
        import multiprocessing
        from policyloop.store import delivery
        delivery.AT_EXIT = 120
        put = lambda: Store().put(make_letter(), sys.argv[1])
        {start}"""
    python(program, target.url)
    assert len(target.arrived()) == 1


def test_a_hung_target_is_waited_for_once_and_takes_no_time_from_another(local, make_target, monkeypatch):
    other, letter, waits = make_target("sqlite"), make_letter(), []
    join = delivery.Sender.join
    monkeypatch.setattr(delivery.Sender, "join", lambda *arguments: waits.append(join(*arguments)))
    monkeypatch.setattr(delivery, "AT_EXIT", 0)
    monkeypatch.setattr(delivery, "POLL", 4000)
    monkeypatch.setattr(delivery, "MAX_BACKOFF", 4000)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        local.put(make_letter(), f"amqp://127.0.0.1:{silent.getsockname()[1]}/")
        other.stop()
        local.put(letter, other.url)
        eventually(lambda: triage.find(local, triage.Filter(id=[letter["id"]]))[0].delivery_error)
        other.start()
        local.close()
        local.close()
        assert len(waits) == 2
        eventually(other.arrived)


def test_amqps_checks_the_brokers_certificate():
    context = RabbitMQTarget("AMQPS://ops:hunter2@127.0.0.1/")._parameters.ssl_options.context
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


def test_a_silent_target_holds_up_nothing(local, make_target, monkeypatch):
    other = make_target("sqlite")
    monkeypatch.setattr(targets, "LAST_RESORT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"amqp://127.0.0.1:{silent.getsockname()[1]}/"
        stuck = make_letter()
        local.put(stuck, url)
        local.put(make_letter(), other.url)
        eventually(other.arrived)
        assert triage.find(local, triage.Filter(id=[stuck["id"]]))[0].delivery_error == ""  # still trying
        with pytest.raises(StoreError, match="no answer"):
            deliver_now(make_letter(), url)


def test_a_checkpoint_is_delivered_only_once_it_lapses(local, make_target):
    target = make_target("sqlite")
    saved, plain, lease = make_letter(rule=PROCESS_DIED), make_letter(), local.lease(600)
    saved = local.get(save_live(lease, saved["id"], target.url))
    local.put(plain, target.url)
    delivered(local)
    assert list(target.arrived()) == [plain["id"]]
    lapse(local)
    delivered(local)
    assert set(target.arrived()) == {plain["id"], saved["id"]}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("exchange=amq.direct&routing_key=nobody", "unroutable"),
        ("exchange=typo", "no exchange"),
        ("queue=full", "rejected"),
    ],
)
def test_a_message_that_the_broker_drops_is_not_taken_for_delivered(rabbitmq, query, cause):
    with rabbitmq.connect() as connection:
        connection.channel().queue_declare(
            "full", durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
        )
    with pytest.raises(StoreError, match=cause):
        deliver_now(make_letter(), f"{rabbitmq.url}?{query}")


def test_a_user_who_may_only_publish(rabbitmq, monkeypatch):
    url, letter = rabbitmq.add_publisher("courier"), make_letter()
    with rabbitmq.connect() as connection:
        channel = connection.channel()
        channel.queue_declare("given", durable=True)
        channel.queue_bind("given", "amq.direct", "letters")
    with pytest.raises(StoreError, match=r"no queue 'absent'.*ACCESS_REFUSED"):
        deliver_now(letter, f"{url}?queue=absent")
    # Some brokers refuse such a user even a passive declare.
    monkeypatch.delattr(type(channel), "queue_declare")
    monkeypatch.delattr(type(channel), "exchange_declare")
    for query in ("queue=given", "exchange=amq.direct&routing_key=letters"):
        deliver_now(letter, f"{url}?{query}")
    assert [letter_id for letter_id, _ in rabbitmq.take(f"{url}?queue=given")] == [letter["id"]] * 2


def test_a_broker_with_a_lower_limit_gets_a_summary(local, make_target):
    target, letter = make_target("rabbitmq"), awkward_letter(5_000_000)
    local.put(letter, target.url)
    delivered(local)
    assert target.arrived()[letter["id"]]["body_in_store"]


def test_an_existing_queue_keeps_its_arguments_and_messages_outlive_a_restart(rabbitmq):
    with rabbitmq.connect() as connection:
        connection.channel().queue_declare("own", durable=True, arguments={"x-max-length": 9})
    letter, queues = make_letter(), [f"{rabbitmq.url}?queue=own", rabbitmq.new_queue()]
    for url in queues:
        deliver_now(letter, url)
    rabbitmq.stop()
    rabbitmq.start()
    assert [rabbitmq.take(url)[0][0] for url in queues] == [letter["id"]] * 2


@pytest.mark.parametrize("queue", [{"MaximumMessageSize": "1024"}, {"suffix": ".fifo", "FifoQueue": "true"}])
def test_sqs_queues_that_are_small_or_ordered(local, sqs, queue):
    url, letter = sqs.new_queue(**queue), make_letter(diagnostic="x" * 2000)
    local.put(letter, url)
    delivered(local)
    assert [letter_id for letter_id, _ in sqs.take(url)] == [letter["id"]]


@pytest.mark.parametrize("written", ["${OPS_URL}", "amqp://ops:${OPS_PASSWORD}@{host}/", "amqp://ops:hunter2@{host}/"])
def test_no_password_is_stored_or_shown(local, dlq, monkeypatch, written):
    host = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("OPS_URL", f"amqp://ops:hunter2@{host}/")
    monkeypatch.setenv("OPS_PASSWORD", "hunter2")
    local.put(make_letter(), written.replace("{host}", host))
    eventually(lambda: triage.find(local, triage.Filter())[0].delivery_error)
    assert "hunter2" not in dlq("flush", code=1).output + str(local.database.read("SELECT * FROM policyloop_letters"))


def test_flush_expands_variables_and_takes_a_password_that_was_not_stored(local, dlq, make_target, monkeypatch):
    folder, queue = make_target("sqlite"), make_target("rabbitmq")
    monkeypatch.setattr(local, "deliver_to", lambda url: None)
    local.put(make_letter(), "${OPS_URL}")
    local.put(make_letter(), queue.url)
    output = dlq("flush", code=1).output
    assert "OPS_URL is not set" in output
    assert "--url" in output
    monkeypatch.setenv("OPS_URL", folder.url)
    assert dlq.json("flush", "--url", queue.url) == {"delivered": 2, "waiting": 0, "errors": []}
    assert len(folder.arrived()) == len(queue.arrived()) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("${NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("redis://ops:hunter2@127.0.0.1", "unknown URL scheme 'redis:'"),
        ("letters.db", "no scheme"),
        ("sqlite:///:memory:", "must name a file"),
        ("http://127.0.0.1/hook", "SQS queue URL"),
        ("amqp://ops:hunter2@127.0.0.1/?qeue=x", "qeue"),
        ("amqp:ops:hunter2@127.0.0.1/", "must begin with amqp://"),
        ("amqp://ops:hunter2/x@127.0.0.1/", "percent-encode"),
        ("postgresql://ops:x@hunter2@127.0.0.1/db", "percent-encode"),
        ("postgresql://ops:hunter2@127.0.0.1/db?sslmod=require", "sslmod"),
    ],
)
def test_a_url_that_can_never_work_is_refused(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        check_target(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("scheme", "extra"), [("postgresql", "postgres"), ("amqps", "rabbitmq"), ("https", "sqs")])
def test_a_missing_extra_names_its_install_command(monkeypatch, scheme, extra):
    monkeypatch.setattr(urls, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=rf"pip install 'policyloop\[{extra}\]'"):
        check_target(f"{scheme}://127.0.0.1/1/x")


def test_importing_loads_no_extra():
    loaded = "{'psycopg', 'pika', 'boto3', 'anthropic'} & set(sys.modules)"
    python(f"import policyloop.cli.dlq; assert not {loaded}")
