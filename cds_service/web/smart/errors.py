"""Errors that are rendered as a page for the clinician."""

from collections.abc import Sequence
from typing import NamedTuple

from flask import url_for

from cds_service.web.smart.scopes import LaunchView


class PageLink(NamedTuple):
    label: str
    url: str
    new_tab: bool = False


class PageError(Exception):
    def __init__(self, status: int, title: str, text: str, links: Sequence[PageLink] = ()) -> None:
        super().__init__(title)
        self.status, self.title, self.text, self.links = status, title, text, links


def build_launch_url(view: LaunchView, iss: str, launch: str | None = None) -> str:
    return url_for(f"smart.launch_{view}", iss=iss, launch=launch)


def build_relaunch_error(status: int, cause: str, view: LaunchView = "child", iss: str | None = None) -> PageError:
    """With `iss`, the page links to a new tab, because most EHR sign-in pages refuse to be framed."""
    links = [PageLink("Sign in again in a new tab", build_launch_url(view, iss), new_tab=True)] if iss else []
    return PageError(status, "Launch again", f"{cause} Launch the app again from the EHR.", links)
