"""Event loops, and green threads."""

from signal import SIGTERM

from tests.hosts.runner import Scenario

GREEN = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import eventlet; eventlet.monkey_patch()",
}

SCENARIOS = [
    Scenario(
        "uvloop, with a handler set inside the loop",
        """
        import uvloop
        async def main(): signal.signal(signal.SIGTERM, lambda *_: None)
        instrument(); uvloop.run(main())
        """,
    ),
    *(
        scenario
        for loop in ("asyncio", "uvloop")
        for scenario in [
            Scenario(
                f"{loop} handles SIGTERM, and the default is back after the loop",
                f"""
                import asyncio, {loop}
                async def main():
                    loop, stop = asyncio.get_running_loop(), asyncio.Event()
                    await async_call("before"); loop.add_signal_handler(signal.SIGTERM, stop.set)
                    send("SIGTERM"); await stop.wait(); await async_call("after")
                    loop.remove_signal_handler(signal.SIGTERM)
                instrument(); {loop}.run(main()); terminated()
                """,
                status=-SIGTERM,
                arrive="before after",
            ),
            Scenario(
                f"SIGTERM kills an idle loop of {loop}, with instrument() inside it",
                f"""
                import asyncio, {loop}
                async def main():
                    instrument(); await async_call(); send("SIGTERM")
                    while True: await asyncio.sleep(0.05)
                {loop}.run(main())
                """,
                status=-SIGTERM,
                arrive="acme",
            ),
        ]
    ),
    Scenario(
        "trio receives SIGTERM, and then leaves it to kill",
        """
        import trio
        async def main():
            with trio.open_signal_receiver(signal.SIGTERM) as received:
                await async_call(); send("SIGTERM"); say(await anext(received))
            send("SIGTERM"); await trio.sleep_forever()
        instrument(); trio.run(main)
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    *(
        Scenario(
            f"gevent patches after {name}, and requests calls over HTTPS",
            f"""
            instrument(endpoint=os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]); {code}
            from gevent import monkey; monkey.patch_all()
            import requests
            with tenant("acme"): say(requests.post(os.environ["LLM_URL"], json=CHAT).content)
            """,
            arrive=arrive,
            llm="https",
            variables={"OTEL_METRICS_EXPORTER": metrics},
        )
        for name, code, arrive, metrics in [
            ("instrument()", "", "acme", "none"),
            ("instrument() with metrics", "", "acme", "otlp"),
        ]
    ),
    Scenario(
        "gevent patches after a call, and SIGTERM comes",
        """
        import warnings; warnings.simplefilter("ignore")
        instrument(); call("before")
        from gevent import monkey; monkey.patch_all()
        call("after"); terminated()
        """,
        status=-SIGTERM,
        arrive="before after",
    ),
    Scenario(
        "gevent handles SIGTERM in a greenlet",
        """
        import gevent
        instrument(); call(); stop = threading.Event(); gevent.signal_handler(signal.SIGTERM, stop.set)
        send("SIGTERM"); until(stop.is_set)
        """,
        first=GREEN["gevent"],
        arrive="acme",
    ),
    Scenario(
        "gevent waits for every greenlet",
        "import gevent; instrument(); gevent.spawn(call); gevent.wait()",
        first=GREEN["gevent"],
        variables={"OTEL_BSP_SCHEDULE_DELAY": "200"},
        arrive="acme",
    ),
    *(
        Scenario(f"{library}, {name}", "instrument(); call()\n" + code, first=patch, **columns)
        for library, patch in GREEN.items()
        for name, code, columns in [
            ("an exit", "", {"arrive": "acme"}),
            ("a fork", "in_child(lambda: call('child'))", {"arrive": "acme child"}),
            (
                "a child outlives the schedule of its parent's export",
                "in_child(lambda: time.sleep(0.6))",
                {"arrive": "acme", "variables": {"OTEL_BSP_SCHEDULE_DELAY": "200"}},
            ),
            (
                "the app raises SIGTERM, and would otherwise go on to exit",
                "signal.raise_signal(signal.SIGTERM); say('still alive'); os._exit(4)",
                {"status": -SIGTERM, "arrive": "acme"},
            ),
            (
                "the app's handler calls os._exit",
                "signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); terminated()",
                {"status": 7},
            ),
            ("SIGTERM with a silent collector", "terminated()", {"status": -SIGTERM, "collector": "silent"}),
            (
                "SIGTERM while a greenlet never yields",
                "def spin():\n  send('SIGTERM')\n  while True: pass\nin_thread(spin); idle()",
                {"status": -SIGTERM, "arrive": "acme"},
            ),
        ]
    ),
    Scenario(
        "gevent leaves threads unpatched, and SIGTERM comes",
        "instrument(); call(); terminated()",
        first="from gevent import monkey; monkey.patch_all(thread=False, queue=False)",
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "gevent, SIGTERM while all greenlets wait for ever",
        "import socket; instrument(); call(); pair = socket.socketpair(); send('SIGTERM'); pair[0].recv(1)",
        first=GREEN["gevent"],
        status=-SIGTERM,
        arrive="acme",
    ),
]
