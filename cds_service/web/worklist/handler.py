"""The components and access checks that the worklist's pages share."""

from functools import partial

from cds_service.config.settings import Settings
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart.errors import PageError
from cds_service.web.smart.sessions import SessionManager, SmartSession
from cds_service.web.worklist.access import PatientAccess, fetch_demographics


class WorklistHandler:
    def __init__(
        self, settings: Settings, gateway: EhrGateway, store: Store, clock: Clock, sessions: SessionManager
    ) -> None:
        self._settings = settings
        self._gateway = gateway
        self._store = store
        self._clock = clock
        self._sessions = sessions

    def _require_session(self) -> SmartSession:
        session = self._sessions.get_current_session()
        if not session.can_view_worklist:
            text = f"To see it, ask for {session.user} to be added to outreach_users in the service's settings."
            raise PageError(403, "The outreach list is for named staff", text)
        session.require_scopes(["Patient"], "the clinic's children")
        return session

    def _create_access(self, session: SmartSession) -> PatientAccess:
        client, mapper = session.get_fhir_client(), self._gateway.get_site_config(session.ehr).mapper
        return PatientAccess(partial(fetch_demographics, client, mapper, self._settings.deadline_seconds))
