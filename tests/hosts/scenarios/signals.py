"""Apps that handle, block or inspect signals."""

from signal import SIGINT, SIGTERM

from tests.hosts.runner import Scenario

SCENARIOS = [
    *(
        Scenario(
            f"SIGTERM kills, and the call goes by {collector}",
            "instrument(); call(); print('left in the buffer'); terminated()",
            status=-SIGTERM,
            arrive="acme",
            collector=collector,
        )
        for collector in ("grpc", "file")
    ),
    Scenario(
        "SIGTERM runs no finally block and no exit handler",
        """
        import atexit
        atexit.register(say, "exit handler"); instrument(); call()
        try: terminated()
        finally: say("finally")
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario("SIGTERM before any call", "instrument(); terminated()", status=-SIGTERM, collector="silent"),
    Scenario(
        "a second SIGTERM while we wait",
        "instrument(); call(); send('SIGTERM', 'SIGTERM'); idle()",
        status=-SIGTERM,
        collector="silent",
        max_exit_seconds=0.8,
    ),
    Scenario(
        "SIGINT while we wait after SIGTERM",
        "instrument(); call(); send('SIGTERM', 'SIGINT'); idle()",
        status=-SIGTERM,
        collector="silent",
    ),
    Scenario(
        "another handler of the app's would exit while we wait after SIGTERM",
        """
        signal.signal(signal.SIGHUP, lambda *_: os._exit(5))
        instrument(); call(); send("SIGTERM", "SIGHUP"); idle()
        """,
        status=-SIGTERM,
        collector="silent",
    ),
    Scenario(
        "Ctrl-C ends the app",
        "sys.tracebacklimit = 0; instrument(); call(); send('SIGINT'); idle()",
        status=-SIGINT,
        arrive="acme",
    ),
    Scenario(
        "a handler calls the previous one if it can",
        """
        def handler(number, frame):
            if callable(previous): previous(number, frame)
            say("cleaned up"); sys.exit(7)
        instrument(); call(); previous = signal.signal(signal.SIGTERM, handler); terminated()
        """,
        status=7,
        arrive="acme",
    ),
    Scenario(
        "a handler restores the default that it found, and raises the signal again",
        """
        def handler(number, frame):
            if callable(previous): previous(number, frame)
            elif previous == signal.SIG_DFL:
                say("default"); signal.signal(number, signal.SIG_DFL); signal.raise_signal(number)
            say("still alive")
        instrument(); call(); previous = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler); terminated()
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "a library sets its handler only in place of the default",
        """
        instrument(); call()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        terminated()
        """,
        status=7,
        arrive="acme",
    ),
    Scenario(
        "a handler is set for a while, through a name imported before us",
        """
        from signal import signal as set_handler
        instrument(); call("before")
        set_handler(signal.SIGTERM, set_handler(signal.SIGTERM, print))
        call("after"); terminated()
        """,
        status=-SIGTERM,
        arrive="before after",
    ),
    Scenario(
        "a handler stays through instrument() and uninstrument()",
        """
        instrument(); call(); signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        uninstrument(); instrument(); uninstrument(); terminated()
        """,
        status=7,
        arrive="acme",
    ),
    Scenario(
        "a handler flushes while the app is in a call",
        """
        def handler(number, frame):
            flush(0.5); sys.exit(7)
        def wrap(transport):
            transport.handler = lambda request: terminated()
            return transport
        instrument(); signal.signal(signal.SIGTERM, handler); call("outer", wrap=wrap)
        """,
        status=7,
        arrive="outer",
    ),
    *(
        Scenario(
            f"faulthandler has SIGTERM {when} instrument()",
            f"""
            import faulthandler
            dump = open("dump", "w"); {code}
            call(); send("SIGTERM"); until(lambda: os.path.getsize("dump"))
            """,
            arrive="acme",
        )
        for when, code in {
            "before": "faulthandler.register(signal.SIGTERM, dump, all_threads=False); instrument()",
            "after": "instrument(); faulthandler.register(signal.SIGTERM, dump, all_threads=False)",
        }.items()
    ),
    *(
        Scenario(
            f"sigwait after a call that went by {collector}",
            """
            instrument(); call(); flush(15)
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                os.kill(os.getpid(), number); time.sleep(0.3)  # Any thread that can take it does so now.
                say(signal.sigwait([number]))
            """,
            arrive="acme",
            collector=collector,
            variables={"OTEL_METRICS_EXPORTER": "otlp"},
        )
        for collector in ("http", "grpc")
    ),
    Scenario(
        "a blocked SIGTERM stays pending through calls, a fork and the exit",
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); os.kill(os.getpid(), signal.SIGTERM)
        instrument(); call(); in_child(lambda: say(signals("SigBlk"))); say(signal.sigpending())
        """,
        arrive="acme",
    ),
    Scenario(
        "the app's wake-up descriptor stays its own",
        """
        reader, writer = os.pipe2(os.O_NONBLOCK); signal.set_wakeup_fd(writer)
        instrument(); call(); signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.raise_signal(signal.SIGUSR1); say(os.read(reader, 9), signal.set_wakeup_fd(-1) == writer)
        """,
    ),
    Scenario(
        "signal.signal and os._exit take and refuse the same arguments",
        """
        def attempt(function, *arguments, **options):
            try: say(repr(function(*arguments, **options)))
            except Exception as error: say(repr(error))
        instrument(); call()
        attempt(signal.signal, signalnum=15, handler=signal.SIG_DFL)
        attempt(signal.signal, signal.SIGTERM, None); attempt(signal.signal, signal.SIGKILL, signal.SIG_DFL)
        in_thread(lambda: attempt(signal.signal, signal.SIGTERM, signal.SIG_DFL)).join()
        attempt(os._exit, "text"); attempt(os._exit, 2**70)
        call(); os._exit(status=3)
        """,
        status=3,
        arrive="acme acme",
    ),
    Scenario(
        "SIGTERM after instrument() on another thread",
        "in_thread(lambda: (instrument(), call(), flush(15))).join(); terminated()",
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "SIGTERM after uninstrument() on another thread",
        "instrument(); call(); in_thread(uninstrument).join(); terminated()",
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "the main thread would end while we wait after SIGTERM",
        "instrument(); call(); in_thread(lambda: os.kill(os.getpid(), signal.SIGTERM)).join(); time.sleep(1)",
        status=-SIGTERM,
        collector="silent",
    ),
    Scenario(
        "SIGTERM while the exit waits for the app's thread",
        "instrument(); call(); in_thread(lambda: (after_the_main_thread(), terminated()))",
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "SIGTERM while the app's exit handler is stuck",
        "import atexit; atexit.register(terminated); instrument(); call()",
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "SIGPIPE has its default action, stderr's reader is gone, and the collector refuses",
        """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)
        instrument(); call()
        """,
        collector="refusing",
    ),
    Scenario(
        "Ctrl-C while we wait at a normal exit",
        """
        import socket
        collector = socket.create_server(("127.0.0.1", 0))
        def interrupt_our_export():
            threading.main_thread().join(); connection = collector.accept()
            os.kill(os.getpid(), signal.SIGINT); idle()
        in_thread(interrupt_our_export, daemon=True)
        instrument(endpoint="http://%s:%d" % collector.getsockname()); call()
        """,
    ),
    Scenario(
        "faulthandler keeps SIGTERM in a forked child",
        """
        import faulthandler
        faulthandler.register(signal.SIGTERM, dump := open("dump", "w")); instrument()
        in_child(lambda: signal.raise_signal(signal.SIGTERM))
        """,
    ),
    Scenario(
        "a handler calls uninstrument(), restores the default and raises the signal again",
        """
        def handler(number, frame):
            uninstrument(); signal.signal(number, signal.SIG_DFL); signal.raise_signal(number)
        instrument(); signal.signal(signal.SIGTERM, handler); call(); terminated()
        """,
        status=-SIGTERM,
        arrive="acme",
    ),
    Scenario(
        "a timer's handler raises again and again while we wait in os._exit",
        """
        def interrupt(number, frame):
            if frame.f_globals["__name__"] not in ("__main__", "kit"): raise TimeoutError
        instrument(); call(); signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.01); os._exit(3)
        """,
        status=3,
        collector="silent",
    ),
    Scenario(
        "SIGTERM while the app is in flush()",
        """
        instrument(); call(); in_thread(lambda: (time.sleep(0.1), send("SIGTERM")), daemon=True)
        flush(600); idle()
        """,
        status=-SIGTERM,
        collector="silent",
    ),
    Scenario(
        "SIGTERM after the app has replaced its options, and the first collector is silent",
        "instrument(); call(); instrument(file='traces.jsonl'); call(); terminated()",
        status=-SIGTERM,
        collector="silent",
    ),
]
