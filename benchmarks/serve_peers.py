"""Handlers behind the same HTTP server as `serve`: `python -m benchmarks.serve_peers NAME OPTIONS`.

Each prints its address, and runs until its input closes. The options are uvicorn's, as JSON, since this also
runs in the peers' Python.
"""

import gc
import os
import socket
import sys
import threading

import msgspec
import uvicorn


class Candidate(msgspec.Struct, gc=False):
    id: str
    features: dict[str, float]


class Visit(msgspec.Struct, gc=False):
    context: dict[str, float]
    candidates: list[Candidate]


def empty():
    return lambda body: b"{}"


def vowpal():
    """It only chooses: it logs nothing, and its model never changes."""
    from benchmarks.vowpal import Vowpal

    model, decode = Vowpal("--quiet"), msgspec.json.Decoder(Visit).decode

    def answer(body):
        visit = decode(body)
        arms = [model.arm(each.id, each.features.values()) for each in visit.candidates]
        shown = model.choose(visit.context.values(), arms)
        return msgspec.json.encode(
            {"arms": [visit.candidates[shown.position].id], "propensities": [shown.probability]}
        )

    return answer


def main():
    answer = {"empty": empty, "vowpal": vowpal}[sys.argv[1]]()
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    gc.freeze()  # as `serve` does

    async def app(scope, receive, send):
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        reply = answer(body)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, **msgspec.json.decode(sys.argv[2]))).run([listener])


if __name__ == "__main__":
    main()
