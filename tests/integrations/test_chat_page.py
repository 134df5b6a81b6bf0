"""The chat example's page, in a real browser."""

import os
import subprocess
import sys

from playwright.sync_api import expect

from policyloop.testing import stream_error
from tests.support.browser import DESKTOP, PHONE, fits_its_width, screenshot
from tests.support.chat_service import EXAMPLE, service

__all__ = ["service"]

HANGS_AFTER_THE_REFUND = """
import asyncio, socket, sys
from tests.support.chat_service import Service

async def hang(request):
    print("asked", flush=True)
    await asyncio.Event().wait()

service = Service()
service.before_reply = hang
service.server().run([socket.socket(fileno=int(sys.argv[1]))])
"""


def sign_in(page, token="key-tenant-0"):
    page.get_by_label("Token").fill(token)
    with page.expect_request_finished():
        page.get_by_label("Token").blur()


def type_and_send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_text("Send", exact=True).click()


def say(page, text):
    type_and_send(page, text)
    expect(page.locator(".user").last).to_have_text(text)
    expect(page.locator("#send")).to_be_enabled()


def test_a_reload_at_the_approval_on_a_phone_and_another_replica(service, new_page):
    one, other = service.start(), service.start()
    page = new_page(one, PHONE)
    sign_in(page)
    say(page, "<img src=x> " + "and a long story " * 40)
    say(page, "refund A-1 800 A-2 700")
    expect(page.get_by_text("Approve", exact=True)).to_be_in_viewport(ratio=1)
    page.reload()
    expect(page.get_by_text("Approve", exact=True)).to_be_in_viewport(ratio=1)
    assert (page.locator("img").count(), page.locator(".user").count(), fits_its_width(page)) == (0, 2, True)
    screenshot(page, "chat-approval")

    tab = new_page(page.url.replace(one, other), DESKTOP)
    sign_in(tab)
    tab.get_by_text("Decline", exact=True).click()
    tab.get_by_text("Approve", exact=True).click()
    expect(tab.locator(".receipt")).to_have_text("Refunded $700.00 on order A-2.")
    for _ in range(2):  # the first page still shows the questions
        page.get_by_text("Approve", exact=True).tap()
    expect(page.locator("#status")).to_contain_text("has moved on")
    expect(page.locator(".receipt")).to_have_text("Refunded $700.00 on order A-2.")
    assert service.refunds() == [("tenant-0", "A-2", 700)]


def test_a_send_that_fails_keeps_its_text_and_runs_once(service, new_page):
    page = new_page(service.start())
    sign_in(page, "expired")
    type_and_send(page, "refund A-1 40")
    expect(page.locator("#status")).to_have_text("That was not sent. Unknown token.")
    expect(page.get_by_label("Message")).to_have_value("refund A-1 40")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    sign_in(page)
    page.route("**/messages", lose_the_answer, times=1)
    page.locator("#send").click()
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("refund A-1 40")
    page.locator("#send").click()
    expect(page.get_by_label("Message")).to_be_empty()
    expect(page.locator("#send")).to_be_enabled()
    assert (page.locator(".user").count(), len(service.model.requests)) == (1, 2)


def test_a_refund_is_shown_though_the_model_s_stream_breaks_after_it(service, new_page):
    async def break_after_the_refund(request):
        return stream_error() if len(request["messages"]) == 3 else None

    service.policy.write_text(service.policy.read_text() + "[model]\nretry = []\n")
    service.before_reply = break_after_the_refund
    page = new_page(service.start())
    sign_in(page)
    say(page, "refund A-1 40")
    shown = ["refund A-1 40", "Refunded $40.00 on order A-1.", "The assistant could not finish."]
    expect(page.locator("#log p")).to_contain_text(shown)
    expect(page.locator(".model")).to_have_count(0)
    screenshot(page, "chat-broken")
    say(page, "thanks")
    expect(page.locator(".model")).to_have_text("refund A-1 40|thanks")


def test_a_restart_at_the_approval_and_a_kill_after_the_refund(service, new_page):
    listener = service.listen()
    page = new_page(service.start(listener))
    sign_in(page)
    say(page, "refund A-2 800")
    service.stop()

    service.policy.write_text(service.policy.read_text().replace('"10s"', '"1s"'))
    command = [sys.executable, "-c", HANGS_AFTER_THE_REFUND, str(listener.fileno())]
    environment = os.environ | {"PYTHONPATH": str(EXAMPLE.parents[2])}
    with subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment, stdout=subprocess.PIPE) as replica:
        try:
            page.get_by_text("Approve", exact=True).click()
            expect(page.locator(".receipt")).to_have_text("The refund is paid.")
            assert replica.stdout.readline() == b"asked\n"
        finally:
            replica.kill()

    service.start(listener)
    expect(page.locator("#log .notice")).to_contain_text("could not finish")
    expect(page.locator(".receipt")).to_have_text("Refunded $800.00 on order A-2.")
    screenshot(page, "chat-killed")
    say(page, "hello?")
    expect(page.locator(".model")).to_have_text("refund A-2 800|hello?")
    assert service.refunds() == [("tenant-0", "A-2", 800)]
