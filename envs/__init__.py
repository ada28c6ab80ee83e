"""One file per suite, found by its name, which is what `env.backend` says.

A suite's file imports from `scanrl.suite`, and defines:

    tasks()                    The names of its tasks.
    make(config, user_class)   An `Adapter`, from an `EnvConfig`. For a named task, no class.

and any of these that it needs:

    base_class()     What a user's own class must subclass.
    view(config)     A `Scene` or a `Page` for `scanrl render`, or None.
    has_task(name)   Asked about a name that `tasks()` lacks, before that is refused.
    needs(name)      What a task needs beyond the suite's extra, for `scanrl list`; or None.
    host_problem(config)   Why the host cannot step a task while an accelerator learns; or None.
    has_own_memory(config)   Whether a task's simulator takes GPU memory outside XLA's pool.
    OFFERS           Which of `wrappers`, `num_workers`, `randomizer` and `opponent` it takes.
    DEFAULTS         Values of `env_kwargs` that a run records even if they are not given.
    IS_PYTHON        True if Python steps its tasks, so that `make` gives a `PythonAdapter`.
    REFUSED          Why a name cannot be run, by name.
    ELSEWHERE        What to add when a name is unknown: where further tasks come from.
    OWN_GAME         What to add when a task is taken for a game of two players: how to write one.
    KIND             What to call a task in messages.
    PACKAGES         The packages whose versions a run records.
    EXTRA            The extra of scanrl that installs them.

The harness repeats actions. For `env.info`, an `Adapter` fills `Outcome.info`, and for
`env.randomize` and `env.schedule` it gives `parameters` and `with_parameters`. Without them, those
keys are refused.

Importing the file and calling `tasks()` must not start JAX, so import the suite's library inside
the other functions. A file without `make` is a helper, not a suite.
"""
