"""Cookies that work inside an EHR's iframe. They hold random ids, never a token."""

from datetime import timedelta

from flask import request
from werkzeug import Response


class CookieJar:
    def __init__(self, public_url: str) -> None:
        self._public_url = public_url

    def _get_cookie_names(self, name: str) -> list[str]:
        """Over HTTP (loopback only) Safari drops Secure cookies, so a non-Secure duplicate is added."""
        is_http = self._public_url.startswith("http:")
        return [f"__Secure-t1d-{name}", *([f"t1d-{name}"] if is_http else [])]

    def read_cookie(self, name: str) -> str | None:
        return next(filter(None, map(request.cookies.get, self._get_cookie_names(name))), None)

    def read_by_prefix(self, prefix: str) -> list[str]:
        """Return the distinct values of the cookies whose names start with `prefix`."""
        prefixes = tuple(self._get_cookie_names(prefix))
        return sorted({value for name, value in request.cookies.items() if value and name.startswith(prefixes)})

    def set_cookie(
        self, response: Response, name: str, value: str, path: str, max_age: timedelta | None = None
    ) -> None:
        """Without `max_age`, the cookie lasts until the browser closes."""
        for cookie_name in self._get_cookie_names(name):
            secure = cookie_name.startswith("__Secure-")
            response.set_cookie(
                cookie_name,
                value,
                max_age=max_age,
                path=path,
                httponly=True,
                secure=secure,
                partitioned=secure,
                samesite="None" if secure else "Lax",
            )

    def clear_cookie(self, response: Response, name: str, path: str) -> None:
        self.set_cookie(response, name, "", path, timedelta())
