"""An in-memory EHR: a FHIR server, a SMART authorization server, a CDS Hooks client and their pages."""

from cds_service.demo.ehr.accounts import DEMO_USERS, EhrUser, RegisteredClient
from cds_service.demo.ehr.app import create_ehr_app
from cds_service.demo.ehr.records import ResourceStore
from cds_service.demo.ehr.state import DemoEhr, Example

__all__ = ["DEMO_USERS", "DemoEhr", "EhrUser", "Example", "RegisteredClient", "ResourceStore", "create_ehr_app"]
