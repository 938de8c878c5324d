"""The demo EHR as a WSGI application."""

from urllib.parse import urlsplit

from flask import Flask, Response, render_template
from markdown_it import MarkdownIt
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from cds_service.demo.ehr import authorization, fhir, pages, summary
from cds_service.demo.ehr.state import DemoEhr

# With raw HTML off, tags come out as text; the parser itself refuses links that would run a script.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")


def create_ehr_app(ehr: DemoEhr) -> Flask:
    app = Flask(__name__, static_url_path="/ehr/static")
    app.config["MAX_CONTENT_LENGTH"] = 2**20
    app.jinja_env.globals["ehr"] = ehr
    app.jinja_env.filters.update(markdown=lambda text: Markup(_MARKDOWN.render(text)), format_date=summary.format_date)
    for module in (authorization, fhir, pages):
        app.register_blueprint(module.create_blueprint(ehr))

    @app.errorhandler(HTTPException)
    def render_http_error(error: HTTPException) -> tuple[str, int]:
        return render_template("problem.html", text=error.description), error.code or 500

    @app.after_request
    def set_security_headers(response: Response) -> Response:
        app_origins = {urlsplit(client.redirect_uri)._replace(path="", query="").geturl() for client in ehr.clients}
        response.headers.setdefault(
            "Content-Security-Policy",
            f"default-src 'none'; style-src 'self'; img-src data:; frame-src 'self' {' '.join(sorted(app_origins))}; "
            "frame-ancestors 'self'; base-uri 'none'",
        )
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Referrer-Policy"] = "no-referrer"
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return app
