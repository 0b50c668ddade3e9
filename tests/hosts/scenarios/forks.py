"""Apps that fork, start programs, become daemons or run under a forking server."""

from tests.hosts.runner import Scenario

# The app starts the server on its own file, asks each of the sockets in turn, and stops the server.
SERVER = """
    if __name__ == "__main__":
        import http.client, socket, subprocess
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        fds = [each.fileno() for each in listeners]
        program, *arguments = {command!r}.format(*fds, prefix=sys.prefix).split()
        server = subprocess.Popen(
            [f"{{sys.prefix}}/bin/{{program}}", *arguments], pass_fds=fds, stderr=open("log", "w")
        )
        for number in range(20):
            connection = http.client.HTTPConnection(*listeners[number % 2].getsockname())
            connection.request("GET", "/"); connection.getresponse().read()
        time.sleep(0.5)  # A worker is still in its last request when the reply has been read.
        say("stopping"); server.terminate(); status = server.wait()
        sys.stderr.writelines(line for line in open("log") if "Error" in line or "Traceback" in line)
        sys.exit(status)

    instrument(); call("import")
    def application(environ, start_response):
        call("worker"); start_response("200 OK", [("content-length", "0")])
        return []
    """
UWSGI = (
    "uwsgi --master --processes 2 --die-on-term --virtualenv {prefix} --wsgi-file app.py"
    " --http-socket fd://{0} --http-socket fd://{1} --map-socket 0:1 --map-socket 1:2"
)
GUNICORN = "gunicorn app --preload --workers 2 --no-control-socket --bind fd://{0} --bind fd://{1}"
MULTIPROCESSING = "import multiprocessing; forking = multiprocessing.get_context('fork'); instrument()"

SCENARIOS = [
    *(
        Scenario(
            f"{name}, with a call at import",
            SERVER.format(command=command),
            arrive="import" + " worker" * 20,
            collector=collector,
        )
        for name, command, collector in [
            ("uWSGI", UWSGI, "http"),
            ("uWSGI with threads, to a file", UWSGI + " --threads 2", "file"),
            ("uWSGI with Python's hooks for a child", UWSGI + " --py-call-osafterfork", "http"),
            ("gunicorn's sync workers", GUNICORN, "http"),
        ]
    ),
    Scenario(
        "a fork in C, which runs no Python hooks",
        """
        import ctypes
        instrument(); call("sent"); flush(15); call("queued")
        time.sleep(0.3)  # No fork in C is safe while another thread wants the GIL.
        for _ in range(2):
            if (pid := ctypes.PyDLL(None).fork()) == 0:
                call("child"); os._exit(0)
            say(os.waitpid(pid, 0)[1])
        """,
        arrive="sent queued child child",
    ),
    Scenario(
        "a pool is terminated while its workers are busy",
        f"""
        {MULTIPROCESSING}
        def work(_): call("worker"); ready.release(); idle()
        call("parent"); ready = forking.Semaphore(0)
        with forking.Pool(2) as pool:
            pool.map_async(work, range(2), 1); ready.acquire(); ready.acquire()
        """,
        arrive="parent worker worker",
    ),
    Scenario(
        "a child that made no call is terminated in a long C call",
        f"""
        {MULTIPROCESSING}
        call(); ready = forking.Event()
        child = forking.Process(target=lambda: (ready.set(), sum(range(10**15))))
        child.start(); ready.wait(); time.sleep(0.1); child.terminate(); child.join(); say(child.exitcode)
        """,
        arrive="acme",
    ),
    Scenario(
        "a daemon process of multiprocessing is ended by its parent's exit",
        f"""
        {MULTIPROCESSING}
        ready = forking.Event()
        forking.Process(target=lambda: (call(), ready.set(), idle()), daemon=True).start(); ready.wait()
        """,
        collector="silent",
    ),
    Scenario(
        "a daemon forks twice and closes its descriptors",
        """
        instrument(); call("sent"); flush(15); call("queued")
        if os.fork(): os._exit(0)
        os.setsid()
        if os.fork(): os._exit(0)
        os.chdir("/"); os.closerange(3, 1024); call("daemon")
        """,
        arrive="sent queued daemon",
    ),
    Scenario(
        "a child of a fork on another thread gets SIGTERM",
        """
        def work(): call("child"); os.kill(os.getpid(), signal.SIGTERM); idle()
        instrument(); call("parent"); in_thread(lambda: in_child(work)).join()
        """,
        arrive="parent child",
    ),
    Scenario(
        "a child keeps the app's handler",
        """
        instrument(); call(); signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        in_child(lambda: (os.kill(os.getpid(), signal.SIGTERM), idle()))
        """,
        arrive="acme",
    ),
    *(
        Scenario(
            f"children exit while the parent's export waits for a {collector} collector",
            """
            instrument(); call(); flush(0.2)
            for _ in range(20): in_child(lambda: None)
            in_child(sys.exit)
            """,
            collector=collector,
            variables={"GRPC_VERBOSITY": "ERROR"},  # gRPC notes each fork that comes during a call.
        )
        for collector in ("silent", "silent grpc")
    ),
    Scenario(
        "forks while another thread calls and exports",
        """
        import kit
        def work():
            while not done: call(); flush(0)
        instrument(); call(); flush(15); kit.say = lambda *_: None; done = False; thread = in_thread(work)
        for _ in range(15): in_child(call); say("forked")
        done = True; thread.join()
        """,
    ),
    Scenario(
        "programs that the app starts inherit no mask, action or descriptor of ours",
        """
        import subprocess
        command = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
        instrument(); call(); flush(15)
        os.system(command); subprocess.run(command, shell=True, close_fds=False)
        subprocess.run(command, shell=True, preexec_fn=lambda: None)
        arguments = ["grep", "SigBlk", "/proc/self/status"]
        in_child(lambda: os.execvp("grep", arguments)); os.execvp("grep", arguments)
        """,
        arrive="acme",
    ),
    Scenario(
        "Python 3.12 warns of a fork only if there are threads, and there are none before a call",
        "instrument(); in_child(call)",
        arrive="acme",
        needs_python_312=True,
    ),
    Scenario(
        "a child whose calls are all on a thread gets SIGTERM",
        """
        def work(): in_thread(lambda: call("child")).join(); os.kill(os.getpid(), signal.SIGTERM); idle()
        instrument(); in_child(work)
        """,
    ),
    Scenario(
        "a child's exit with the app's provider repeats none of the parent's calls",
        """
        instrument_own_provider(); call("parent"); left = call("open", stream=True)
        in_child(lambda: (call("child"), sys.exit()))
        """,
        arrive="parent open child",
    ),
    Scenario(
        "a TapTransport is used on both sides of a fork",
        """
        call("parent", wrap=TapTransport); in_child(lambda: (call("child", wrap=TapTransport), sys.exit()))
        """,
        arrive="parent child",
    ),
    Scenario(
        "a pool's worker ignores SIGINT, makes no call, and is terminated in a long C call",
        f"""
        {MULTIPROCESSING}
        def work(): ready.set(); sum(range(10**15))
        ready = forking.Event()
        with forking.Pool(1, lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)) as pool:
            pool.apply_async(work); ready.wait(); time.sleep(0.1)
        """,
    ),
    Scenario(
        "the app waits for any child while we export",
        """
        signal.signal(signal.SIGCHLD, lambda *_: say("reaped", os.waitstatus_to_exitcode(os.wait()[1])))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]); instrument(); call("parent")
        if (pid := os.fork()) == 0: call("child"); os._exit(5)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT); flush(15); say("unblocking")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        """,
        arrive="parent child",
    ),
]
