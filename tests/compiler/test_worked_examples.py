"""The examples at the top of the passes are one session, and print what they say."""

import doctest
import importlib
import pkgutil

from hccl_compiler import columns, passes

IN_ORDER = [
    *("chunking", "survey", "lanes", "_hardware", "_wave", "cost", "_screening", "tuning"),
    *("dataflow", "storage", "schedule", "_flags", "encode", "connections", "_scratch", "assembly"),
    *("_dynamic_parts", "_dynamic_subgraphs", "_dynamic", "_routes", "_repeats", "_fabric_costs"),
]


def test_every_pass_has_an_example_that_holds():
    names = {module.name for module in pkgutil.iter_modules(passes.__path__)}
    assert names == {*IN_ORDER, "_choice", "lowering"}  # which only call the others
    session, runner = {}, doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for module in [passes, *(importlib.import_module(f"{passes.__name__}.{x}") for x in IN_ORDER)]:
        visible = session | vars(module)
        test = doctest.DocTestParser().get_doctest(
            module.__doc__, visible, module.__name__, module.__file__, 0
        )
        result = runner.run(test, clear_globs=False)
        assert result.attempted and not result.failed, module.__name__
        session = test.globs


def test_the_example_of_runs_holds():
    assert doctest.testmod(columns) == (0, 2)
