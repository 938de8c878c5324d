"""The demo EHR, the patient simulator and the seeding of test servers."""
