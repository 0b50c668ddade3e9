"""Ways to end, above all while the collector is dead or something that we might wait for is stuck."""

from signal import SIGTERM
from textwrap import dedent

from tests.hosts.runner import Scenario

ENDINGS = {"SIGTERM": ("terminated()", -SIGTERM), "os._exit": ("os._exit(3)", 3), "exit": ("sys.exit(4)", 4)}
FULL_STDERR = """
    import fcntl
    reader, writer = os.pipe(); os.dup2(writer, 2)
    os.write(2, bytes(fcntl.fcntl(2, fcntl.F_GETPIPE_SZ)))
    """
BROKEN_STDERR = """
    reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)
    """
HELD_LOG_LOCK = """
    import logging
    logging.basicConfig(); held = threading.Event()
    in_thread(lambda: (logging.root.handlers[0].acquire(), held.set(), idle()), daemon=True); held.wait()
    """
STUCK_LOG_HANDLER = """
    import logging
    class Stuck(logging.Handler):
        def emit(self, record): idle()
    logging.root.addHandler(Stuck())
    """
HELD_LOG_QUEUE = """
    import logging.handlers, queue
    records = queue.Queue(); logging.root.addHandler(logging.handlers.QueueHandler(records))
    records.mutex.acquire()  # This is how a signal finds an app that logs busily.
    """
METRICS = {"OTEL_METRICS_EXPORTER": "otlp"}
USUAL_SCHEDULE = {"OTEL_BSP_SCHEDULE_DELAY": "1000"}  # If no thread can start, only the schedule exports.
GEVENT = "from gevent import monkey; monkey.patch_all()"


def ended_by(endings, name, code, **columns):
    """A scenario for each of the endings."""
    return [
        Scenario(f"{way} {name}", f"{dedent(code)}\n{ENDINGS[way][0]}", status=ENDINGS[way][1], **columns)
        for way in endings.split()
    ]


def with_refused_call(endings, name, code, **columns):
    return ended_by(endings, name, "instrument(); call()" + dedent(code), collector="refusing", **columns)


SCENARIOS = [
    *with_refused_call("SIGTERM os._exit exit", "while stderr's pipe is full", FULL_STDERR),
    *with_refused_call("SIGTERM os._exit", "while a thread holds a log handler's lock", HELD_LOG_LOCK),
    *with_refused_call("SIGTERM os._exit", "in the middle of logging through QueueHandler", HELD_LOG_QUEUE),
    *with_refused_call(
        "exit", "while stderr's pipe is full, in Python 3.12", FULL_STDERR, needs_python_312=True
    ),
    *with_refused_call("SIGTERM os._exit", "while a log handler waits for a dead server", STUCK_LOG_HANDLER),
    *with_refused_call("exit", "after stderr's reader has gone", BROKEN_STDERR),
    *with_refused_call("exit", "with stderr closed", "\nsys.stderr.close()"),
    Scenario(
        "two SIGTERMs while stderr's pipe is full",
        f"instrument(); call(){dedent(FULL_STDERR)}send('SIGTERM', 'SIGTERM'); idle()",
        status=-SIGTERM,
        collector="refusing",
    ),
    *ended_by(
        "SIGTERM exit",
        "with metrics and a silent collector",
        "instrument(); call()",
        collector="silent",
        variables=METRICS,
    ),
    *ended_by(
        "os._exit exit",
        "with metrics and a silent gRPC collector",
        "instrument(); call()",
        collector="silent grpc",
        variables=METRICS,
    ),
    *ended_by(
        "os._exit",
        "with the app's provider and a silent collector",
        "instrument_own_provider(); call()",
        collector="silent",
    ),
    *ended_by(
        "exit",
        "with the app's provider and an open stream",
        "instrument_own_provider(); call('ended'); left = call('open', stream=True)",
        arrive="ended open",
    ),
    *ended_by(
        "exit",
        "after uninstrument(), with a silent collector",
        "instrument(); call(); say('stopping'); uninstrument()",
        collector="silent",
    ),
    *ended_by("os._exit", "after uninstrument()", "instrument(); call(); uninstrument()", arrive="acme"),
    *ended_by(
        "exit",
        "with three silent destinations",
        """
        url = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
        instrument(endpoint=url, every_call=url + "/all"); call()
        call(wrap=lambda transport: TapTransport(transport, endpoint=url + "/other"))
        """,
        collector="silent",
    ),
    *ended_by(
        "SIGTERM",
        "while the app's span processor is stuck",
        """
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        class Stuck(SpanProcessor):
            def on_end(self, span): idle()
        provider = TracerProvider(); provider.add_span_processor(Stuck())
        instrument(tracer_provider=provider); left = call(stream=True)
        """,
    ),
    *ended_by(
        "exit",
        "while the file is a pipe that nobody reads",
        """
        import fcntl
        os.mkfifo("traces.jsonl"); pipe = os.open("traces.jsonl", os.O_RDWR)
        os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        instrument(file="traces.jsonl"); call()
        """,
    ),
    Scenario(
        "os._exit from a thread",
        "instrument(); call(); in_thread(lambda: os._exit(3)); idle()",
        status=3,
        arrive="acme",
    ),
    Scenario(
        "the main thread would end while we wait in a thread's os._exit",
        "instrument(); call(); in_thread(lambda: os._exit(3), daemon=True); time.sleep(1); sys.exit(4)",
        status=3,
        collector="silent",
    ),
    Scenario(
        "os._exit from an exit handler",
        "import atexit; instrument(); call(); atexit.register(os._exit, 3)",
        status=3,
        arrive="acme",
    ),
    Scenario(
        "os._exit from a finalizer, as the interpreter shuts down",
        """
        class Last:
            def __del__(self, leave=lambda os=os: os._exit(3)): leave()
        instrument(); call(); last = Last()
        """,
        status=3,
        arrive="acme",
    ),
    Scenario(
        "an uncaught exception", "instrument(); call(); raise KeyError('the app')", status=1, arrive="acme"
    ),
    Scenario(
        "the app's exit handlers take longer than our deadline",
        """
        import atexit
        atexit.register(lambda: (time.sleep(1.8), say("finished"))); instrument(); call()
        """,
        arrive="acme",
    ),
    Scenario(
        "a daemon thread keeps calling through the exit",
        """
        import kit
        def work():
            while True: call()
        instrument(); call(); kit.say = lambda *_: None; in_thread(work, daemon=True); time.sleep(0.1)
        """,
    ),
    Scenario(
        "the app joins every thread",
        """
        instrument(); call()
        for thread in threading.enumerate():
            if thread is not threading.current_thread(): thread.join()
        """,
        arrive="acme",
    ),
    Scenario(
        "the app joins every thread, after we have logged a loss",
        """
        instrument(); call(); uninstrument()
        for thread in threading.enumerate():
            if thread is not threading.current_thread(): thread.join()
        """,
        collector="refusing",
    ),
    Scenario(
        "the app counts its threads, and logs at the level DEBUG",
        """
        import logging
        logging.basicConfig(level=logging.DEBUG, filename="log")
        instrument(); call(); flush(15); say(threading.active_count())
        """,
        arrive="acme",
    ),
    Scenario(
        "the app waits until it is the only thread",
        "instrument(); call(); flush(15); until(lambda: threading.active_count() == 1)",
        arrive="acme",
        variables=METRICS,
    ),
    Scenario(
        "warnings are errors, in development mode",
        "instrument(); call(); flush(15); instrument(file='traces.jsonl'); call('filed'); gc.collect()",
        arrive="acme",
        variables={"PYTHONDEVMODE": "1", "PYTHONWARNINGS": "error"},
    ),
    *(
        Scenario(
            f"Python 3.12, {name}, {collector}",
            code,
            first=first,
            collector=collector,
            arrive=arrive,
            needs_python_312=True,
        )
        for name, first, code in [
            ("a first call in an exit handler", "", "import atexit; instrument(); atexit.register(call)"),
            (
                "a first call after the main thread ended",
                "",
                "instrument(); in_thread(lambda: (threading.main_thread().join(), call()))",
            ),
            # At the exit gevent can start no thread to look up a name, so it needs an idle one.
            ("gevent", GEVENT, "import socket; socket.getaddrinfo('localhost', 1); instrument(); call()"),
        ]
        for collector, arrive in [("silent", None), ("http", "acme")]
    ),
    Scenario(
        "Python 3.12, gevent, silent grpc",
        "instrument(); call()",
        first=GEVENT,
        collector="silent grpc",
        needs_python_312=True,
    ),
    Scenario(
        "Python 3.12, SIGTERM while the exit waits for the app's thread",
        "instrument(); call(); in_thread(lambda: (after_the_main_thread(), terminated()))",
        variables=USUAL_SCHEDULE,
        status=-SIGTERM,
        arrive="acme",
        needs_python_312=True,
    ),
    Scenario(
        "Python 3.12, os._exit from an exit handler",
        "import atexit; instrument(); call(); atexit.register(os._exit, 3)",
        variables=USUAL_SCHEDULE,
        status=3,
        arrive="acme",
        needs_python_312=True,
    ),
]
