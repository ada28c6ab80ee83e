"""Studies: sweeps that take several runs, kept in one folder."""

ORDER = "SCANRL_STUDY_RUN"  # in a child's environment: how it gets runs from the study
