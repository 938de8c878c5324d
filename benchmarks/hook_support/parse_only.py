"""The baseline for any plain Python service: a Flask route that only parses the body, under our own server."""

import json
import sys

from flask import Flask, request

from cds_service.web import server

app = Flask(__name__)


@app.post("/cds-services/dka-risk")
def parse_body() -> dict[str, int]:
    return {"keys": len(json.loads(request.get_data())["prefetch"])}


if __name__ == "__main__":
    server.run_server(lambda: app, port=int(sys.argv[1]), log_level="warning")
