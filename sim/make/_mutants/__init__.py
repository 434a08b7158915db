"""`make mutants`: seeds faults in each block, and counts those that its tests catch.

| Module         | Its job                                                                   |
|----------------|---------------------------------------------------------------------------|
| `blocks`       | Names the builds that are mutated, and finds the tests that run on them   |
| `netlist`      | Lowers a design so that each statement is a cell, which knows its line    |
| `faults`       | Draws the mutants                                                         |
| `circuit`      | Puts them all in one circuit, builds it, and proves some to be equivalent |
| `yosys`        | Runs Yosys for those two                                                  |
| `trials`       | Runs the tests against a mutant, with `harness.cpp` and `forking`         |
| `explanations` | Reads what has been written about the mutants that no test catches        |
| `campaign`     | Takes mutants through all that, until a block has its share               |
| `report`       | Prints the result, and judges it                                          |
"""
