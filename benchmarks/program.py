"""Small whole programs that the client benchmarks start and time. Each prints `ready` first."""

import sys


def bare_ray() -> None:
    from forerun.actors.cluster.private import private_ray

    private_ray.start()
    print("ready", flush=True)
    private_ray.stop()


def client(store: str) -> None:
    """Gets a first result. Then, for each number read, makes that many five-step runs in turn."""
    from systems.on_forerun import chain
    from timing import check

    import forerun as fr

    fr.init(store)
    check(chain.run(0, 1), 1)
    print("ready", flush=True)
    for line in sys.stdin:
        for number in range(int(line)):
            check(chain.run(number, 5), number + 5)
        print("ready", flush=True)
    fr.shutdown()


if __name__ == "__main__":
    if sys.argv[1:]:
        client(sys.argv[1])
    else:
        bare_ray()
