"""The command registry.

To add a command, write a function in the module for its job and list it in `COMMANDS`. Its parameters are the options
and its docstring is the help. It validates its arguments first and imports its workflow afterwards, inside the
function, so that `--help` and usage errors do not wait for slow imports.
"""

from collections.abc import Callable

from cds_service.cli.commands import data, database, modeling, monitoring, patients, service

#: In the order of `t1d-cds --help`.
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": service.start_demo,
    "serve": service.run_service,
    "queries": service.print_queries,
    "doctor": service.diagnose_connections,
    "assess": patients.assess_patients,
    "rank": patients.rank_patients,
    "refresh": patients.refresh_lists,
    "check": patients.check_records,
    "export": data.export_records,
    "import": data.import_records,
    "simulate": data.simulate_clinic,
    "seed": data.seed_test_server,
    "train": modeling.train_model,
    "pool": modeling.pool_models,
    "evaluate": modeling.evaluate_model,
    "monitor": monitoring.monitor_programme,
    "study": modeling.run_cohort_study,
    "records": database.query_audit_records,
    "backup": database.create_backup,
    "restore": database.restore_backup,
}
