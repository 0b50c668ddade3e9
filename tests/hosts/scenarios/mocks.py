"""An app's own tests, which mock the process, the clock or HTTP while we export."""

from signal import SIGTERM

from tests.hosts.runner import Scenario

KEY = {"OTEL_EXPORTER_OTLP_HEADERS": "x-api-key=collector-key"}

SCENARIOS = [
    Scenario(
        "instrument() and os._exit inside a mock of os._exit",
        """
        from unittest import mock
        with mock.patch("os._exit") as leave:
            instrument(); call("before"); os._exit(3); say(leave.call_args_list); call("inside")
        call("after"); uninstrument(); say(os._exit)
        """,
        arrive="before inside after",
    ),
    Scenario(
        "uninstrument() inside mocks of os._exit and signal.signal",
        """
        from unittest import mock
        instrument(); call("first")
        with mock.patch("os._exit") as leave, mock.patch("signal.signal") as set_handler:
            uninstrument(); os._exit(3); say(leave.call_args_list, set_handler.call_args_list)
        instrument(); call("second"); os._exit(4)
        """,
        status=4,
        arrive="first second",
    ),
    Scenario(
        "instrument() inside a mock of signal.signal",
        """
        from unittest import mock
        with mock.patch("signal.signal") as set_handler:
            instrument(); call(); signal.signal(signal.SIGTERM, signal.SIG_IGN)
            say(set_handler.call_args_list)
        terminated()
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "SIGTERM while os.kill and os._exit are mocked",
        """
        from unittest import mock
        instrument(); call()
        with mock.patch("os.kill"), mock.patch("os._exit"), mock.patch("signal.raise_signal"): terminated()
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "a mock of time.sleep sees no call of ours",
        """
        from unittest import mock
        instrument()
        with mock.patch("time.sleep") as sleep:
            left = call(stream=True); call(); flush(0.3); say(sleep.call_count)
        """,
        collector="refusing",
    ),
    Scenario(
        "a first call inside a mock of threading.Thread",
        """
        from unittest import mock
        instrument()
        with mock.patch("threading.Thread") as thread: call("inside"); say(thread.call_count)
        call("after")
        """,
        arrive="inside after",
    ),
    Scenario(
        "a call inside a mock of os.getpid",
        """
        from unittest import mock
        instrument(); call("before")
        with mock.patch("os.getpid", return_value=os.getpid() + 2**23): call("inside")
        call("after")
        """,
        arrive="before inside after",
    ),
    Scenario(
        "freezegun around flush() and the exit, and the collector refuses",
        """
        import freezegun
        instrument(); call(); freezegun.freeze_time("2020-01-01").start(); call(); flush(0.2)
        """,
        collector="refusing",
    ),
    Scenario(
        "freezegun from before instrument() until SIGTERM, and the collector is silent",
        """
        import freezegun
        freezegun.freeze_time("2020-01-01").start(); instrument(); call(); flush(0.2); terminated()
        """,
        status=-SIGTERM,
        collector="silent",
    ),
    *(
        Scenario(
            f"vcrpy records only the app's call, with instrument() {where}",
            f"""
            import requests, vcr
            {outside}
            with vcr.use_cassette("cassette.yaml") as cassette, tenant("acme"):
                {inside}
                requests.post(os.environ["LLM_URL"], json=CHAT); flush(2)
                say([request.path for request in cassette.requests])
            say("collector-key" in open("cassette.yaml").read())
            """,
            arrive="acme",
            llm="http",
            variables=KEY,
        )
        for where, outside, inside in [("outside", "instrument()", ""), ("inside", "", "instrument()")]
    ),
    Scenario(
        "responses sees no request of ours",
        """
        import responses
        instrument()
        with responses.RequestsMock() as mock: call(); flush(2); say(len(mock.calls))
        """,
        arrive="acme",
        variables=KEY,
    ),
    Scenario(
        "requests-mock sees no request of ours, though it answers any",
        """
        import requests_mock
        instrument()
        with requests_mock.Mocker() as mock:
            mock.post(requests_mock.ANY); call(); flush(2); say(mock.call_count)
        """,
        arrive="acme",
        variables=KEY,
    ),
    Scenario(
        "an unknown exception from the HTTP layer is retried",
        """
        class Forbidden(Exception): pass
        def forbid_once(event, arguments):
            if event == "socket.connect" and not forbidden:
                forbidden.append(event); raise Forbidden
        forbidden = []; sys.addaudithook(forbid_once)
        instrument(); call(); say(flush(15), bool(forbidden) == ON)
        """,
        arrive="acme",
    ),
    Scenario(
        "vcrpy records nothing of an export that began before it, or comes after it",
        """
        import vcr
        instrument(); call("before"); flush(15)
        with vcr.use_cassette("cassette.yaml") as cassette: flush(2)
        call("after"); flush(2); say(len(cassette))
        """,
        arrive="before after",
    ),
    Scenario(
        "a cassette that may not record, around the first call, keeps no later call from arriving",
        """
        import requests, vcr
        instrument()
        with vcr.use_cassette("cassette.yaml", record_mode="none"), tenant("inside"):
            try: requests.post(os.environ["LLM_URL"], json=CHAT)
            except Exception as error: say(type(error).__name__)
        call("after")
        """,
        arrive="inside after",
        llm="http",
    ),
    *(
        Scenario(
            f"a first call and flush() inside a mock of {target}",
            f"""
            import httpx, requests
            from unittest import mock
            instrument()
            with mock.patch("{target}") as mocked: call("inside"); flush(0.5); say(mocked.call_count)
            call("after")
            """,
            arrive="inside after",
            collector=collector,
        )
        for target, collector in [
            ("requests.Session.send", "http"),
            ("requests.adapters.HTTPAdapter", "http"),
            ("builtins.open", "file"),
        ]
    ),
    Scenario(
        "a first call inside a patch of sys.modules, which then forgets what was imported",
        """
        import httpx
        from unittest import mock
        instrument()
        with mock.patch.dict(sys.modules): call("inside")
        call("after"); import requests; say(requests.Request("GET", "http://llm.invalid").prepare().url)
        """,
        arrive="inside after",
    ),
    Scenario(
        "sockets are forbidden for a while, as by pytest-socket",
        """
        import httpx
        from unittest import mock
        instrument()
        with mock.patch("socket.socket", side_effect=RuntimeError): call("inside"); flush(0.3)
        call("after")
        """,
        arrive="inside after",
    ),
]
