"""A FHIR server with a fixed latency that serves one page per URL from a file."""

import json
import sys
import time
from pathlib import Path
from urllib.parse import unquote

from flask import Flask, request

from cds_service.web import server

ROUND_TRIP_SECONDS = 0.05


def create_app(pages: dict[str, object]) -> Flask:
    app = Flask(__name__)
    responses = {unquote(url): json.dumps(page) for url, page in pages.items()}

    @app.get("/<path:path>")
    def read_page(path: str) -> str:
        time.sleep(ROUND_TRIP_SECONDS)
        return responses[unquote(request.full_path).partition("&_count=")[0].strip("/?")]

    return app


if __name__ == "__main__":
    server.run_server(
        lambda: create_app(json.loads(Path(sys.argv[1]).read_text())), port=int(sys.argv[2]), log_level="warning"
    )
