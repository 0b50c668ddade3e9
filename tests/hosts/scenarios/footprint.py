"""What we leave in the process: wrappers, handlers, threads and descriptors."""

from tests.hosts.runner import Scenario

SCENARIOS = [
    Scenario(
        "importing does nothing",
        """
        if ON: from otel_prefilltap import TapTransport, TenantMiddleware, flush, instrument, tenant
        say_footprint(); say(thread_count())
        """,
    ),
    *(
        Scenario(
            f"uninstrument() undoes all, with {name}",
            """
            import asyncio, httpx
            methods = dict(vars(httpx.Client))
            for _ in range(2):
                instrument(); call(); asyncio.run(async_call()); uninstrument()
            say_footprint(); say(methods == dict(vars(httpx.Client)))
            until(lambda: thread_count() == 1)
            """,
            **columns,
        )
        for name, columns in {
            "metrics": {"arrive": "acme " * 4, "variables": {"OTEL_METRICS_EXPORTER": "otlp"}},
            "a file": {"arrive": "acme " * 4, "collector": "file"},
        }.items()
    ),
    Scenario(
        "uninstrument() leaves no thread, though the collector refuses",
        "instrument(); call(); uninstrument(); until(lambda: thread_count() == 1)",
        collector="refusing",
    ),
    Scenario(
        "a stream that ends after uninstrument() arrives, and leaves nothing",
        """
        instrument(); left = call(stream=True); uninstrument(); left.read()
        until(lambda: thread_count() == 1); say_footprint()
        """,
        arrive="acme",
    ),
    Scenario(
        "uninstrument() keeps a wrapper that the app put around ours",
        """
        instrument(); call(); inner = os._exit
        os._exit = lambda status: (say("the app's wrapper"), inner(status))
        uninstrument(); instrument(); call(); os._exit(3)
        """,
        status=3,
        arrive="acme acme",
    ),
    Scenario(
        "a TapTransport patches nothing, and exports at a normal exit",
        "call(wrap=TapTransport); say_footprint()",
        arrive="acme",
    ),
    Scenario(
        "the app closes its descriptors and opens 1,100 files, and a signal comes",
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        signal.signal(signal.SIGUSR1, lambda *_: None)
        instrument(); call(); os.closerange(3, 2048)
        files = [os.open(f"own{number}", os.O_CREAT | os.O_WRONLY) for number in range(1100)]
        signal.raise_signal(signal.SIGUSR1); say("written", sum(os.fstat(each).st_size for each in files))
        """,
        arrive="acme",
    ),
    *(
        Scenario(
            f"the app closes its descriptors between exports by {collector}, and keeps its new files",
            """
            instrument(); call("before"); flush(15); os.closerange(3, 1024)
            files = {f"own{number}": open(f"own{number}", "wb", buffering=0) for number in range(20)}
            call("after"); flush(15); gc.collect()
            for file in files.values(): file.write(b"own")
            say({open(name).read() for name in files})
            """,
            arrive="before after",
            collector=collector,
        )
        for collector in ("http", "file")
    ),
    Scenario(
        "the app changes its folder between instrument() and the first call",
        "instrument(file='traces.jsonl'); os.mkdir('other'); os.chdir('other'); call()",
        arrive="acme",
        collector="file",
    ),
    Scenario(
        "the first call comes while no descriptor is free",
        """
        import httpx, resource
        from contextlib import suppress
        call("untraced"); instrument(); taken = []
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with suppress(OSError):
            while True: taken.append(os.dup(0))
        call("starved"); flush(0.1)
        for each in taken: os.close(each)
        call("after")
        """,
        arrive="after",
    ),
    Scenario(
        "the first calls come from eight threads at once",
        """
        import httpx, kit
        instrument(); together = threading.Barrier(8); kit.say = lambda *_: None
        for thread in [in_thread(lambda: (together.wait(), call())) for _ in range(8)]: thread.join()
        uninstrument(); until(lambda: thread_count() == 1)
        """,
        arrive="acme " * 8,
    ),
    Scenario(
        "uninstrument() leaves no thread, though the collector is silent",
        "instrument(); call(); uninstrument(); until(lambda: thread_count() == 1)",
        collector="silent",
        variables={"OTEL_EXPORTER_OTLP_TIMEOUT": "1.5"},  # The last attempt ends by its timeout.
    ),
    Scenario(
        "uninstrument() leaves no descriptor, and wraps no library that is imported later",
        """
        instrument(); call(); uninstrument(); until(lambda: thread_count() == 1); gc.collect()
        say(os.listdir("/proc/self/fd"))
        import aiohttp
        say([name for name, each in vars(aiohttp.ClientSession).items() if hasattr(each, "__wrapped__")])
        """,
        arrive="acme",
    ),
]
