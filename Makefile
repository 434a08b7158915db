# `make help` lists the targets. Each installs what it needs.

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEV := .venv/.dev
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# cocotb gives WAVES a meaning of its own, and the rest are nobody else's business.
SIM_VARIABLES := COLLECTIVE PROGRAM ALGORITHM SYSTEM RANKS SIZE DTYPE OP SEED WAVES
SIM_VARIABLES += REPEAT SKEW SPLITS DYNAMIC FUNCTIONS
unexport $(SIM_VARIABLES)
option = $(if $($(1)),--$(2) '$($(1))')

.DEFAULT_GOAL := help
.PHONY: help setup sim sim-nmc sim-engine sim-nic test interop lint clean

help: ## List the targets
	@sed -n 's/^\([a-z -]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 30

setup: $(READY) ## Create .venv, which holds the `mtia` command

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"open-mtia needs Python 3.11 or newer: name one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

$(DEV): $(READY)
	$(INSTALL) '.[dev]'
	@touch $@

# PyTorch and Dask are large, so only the targets that check their users install them.
$(DEV)-extras: $(DEV)
	$(INSTALL) '.[dev,board,dask,torch]'
	@touch $@

$(DEV)-board: $(DEV)
	$(INSTALL) '.[dev,board]'
	@touch $@

sim: $(READY) ## Run a collective under cocotb: RANKS= SIZE= REPEAT= SKEW= SPLITS= WAVES=1 ...
	@$(BIN)/python -m sim.make.sim $(COLLECTIVE) $(call option,PROGRAM,program) \
		$(call option,ALGORITHM,algorithm) $(call option,SYSTEM,system) $(call option,RANKS,ranks) \
		$(call option,SIZE,size) $(call option,DTYPE,dtype) $(call option,OP,op) \
		$(call option,REPEAT,repeat) $(call option,SKEW,skew) $(call option,SPLITS,splits) \
		$(call option,FUNCTIONS,functions) $(if $(filter-out 0,$(DYNAMIC)),--dynamic) \
		$(call option,SEED,seed) $(if $(filter-out 0,$(WAVES)),--waves build/sim.fst)

sim-nmc sim-engine sim-nic: sim-%: $(DEV) ## Run one block's cocotb tests
	$(BIN)/python -m pytest --quiet --capture=no tests/$*/test_$*.py

.PHONY: bench compiler-bench
compiler-bench: $(READY) ## Time the compiler and the verifier
	$(BIN)/python -m tests.compiler.benchmark

bench: $(READY) ## Measure docs/performance.md on the RTL, or ONLY="latency reduction"
	$(BIN)/python -m sim.make.bench $(ONLY)

.PHONY: calibrate accuracy iterations model-bench auto-bench
calibrate: $(READY) ## Derive the model's constants from the RTL
	$(BIN)/python -m sim.make.calibrate

accuracy: $(READY) ## Compare the model with the RTL, on presets and random systems: ONLY= SEED=
	$(BIN)/python -m sim.make.accuracy $(call option,ONLY,only) $(call option,SEED,seed)

iterations: $(DEV) ## Compare whole iterations with the RTL, and flows with the whole program
	$(BIN)/python -m pytest --verbose --capture=no --tb=short tests/workloads/slow_iterations.py

model-bench: $(READY) ## Time the model on 128 and 4,096 ranks, and check its short cuts: BESIDE=
	$(BIN)/python -m sim.make.model_bench $(call option,BESIDE,beside)

auto-bench: $(READY) ## Judge the choices of `auto` by the model, on 100 collectives: SEED=
	$(BIN)/python -m sim.make._auto_bench $(call option,SEED,seed)

.PHONY: verilog verilog-check synth fpga formal
verilog: $(READY) ## Export Verilog: SYSTEM= BLOCK= GRID=1 OUT=build/verilog
	$(BIN)/mtia verilog $(call option,SYSTEM,system) $(call option,BLOCK,block) \
		$(if $(filter-out 0,$(GRID)),--grid) -o '$(or $(OUT),build/verilog)'

verilog-check: $(DEV) ## Check the larger exports, and simulate the NMC's netlist
	$(BIN)/python -m pytest tests/fpga/slow_systems.py tests/fpga/slow_netlist.py

synth: $(READY) ## Size each block for UltraScale+: SYSTEM=
	$(BIN)/python -m sim.make.synth $(call option,SYSTEM,system)

fpga: $(READY) ## Place and route the fpga chip on an ECP5-85F: SYSTEM= SEED=
	$(BIN)/python -m sim.make.fpga $(call option,SYSTEM,system) $(call option,SEED,seed)

.PHONY: registers board sim-board
registers: $(DEV) ## Write docs/registers.md from rtl/spec
	$(BIN)/python -m sim.make.registers

board: $(DEV)-board ## Build a bitstream into build/board: BOARD=ecpix5 SEED=
	$(BIN)/python -m sim.make.board $(call option,BOARD,board) $(call option,SEED,seed)

sim-board: $(DEV)-board ## Run the host driver against simulated boards, and against Linux
	$(BIN)/python -m pytest --verbose --capture=no --tb=short tests/board/slow_*.py

.PHONY: coverage mutants timing
formal: $(DEV) ## Run every proof
	$(BIN)/python -m pytest --verbose tests/formal/test_*.py tests/formal/slow_*.py

coverage: $(DEV) ## Measure what the tests reach in each block's Verilog, or ONLY="nic nmc"
	$(BIN)/python -m sim.make._coverage $(ONLY)

mutants: $(DEV) ## Seed 100 faults, and see how many the tests catch: SEED= ONLY="nic nmc"
	$(BIN)/python -m pytest --quiet tests/mutants/slow_trials.py
	$(BIN)/python -m sim.make._mutants $(call option,SEED,seed) $(ONLY)

timing: $(READY) ## Time each block of mtia300 in a cell library: LIBERTY=FOLDER ONLY="nic nmc"
	$(BIN)/python -m sim.make._timing $(call option,LIBERTY,liberty) $(ONLY)

test: $(DEV)-extras ## Run every test but those of `make interop`
	$(BIN)/python -m pytest --numprocesses=auto --dist=loadfile --no-loadscope-reorder --durations=15

interop: $(DEV) ## Run the NIC against Linux Soft-RoCE under QEMU; needs Debian
	$(BIN)/python -m pytest --quiet --capture=no --tb=short tests/interop

lint: $(DEV)-extras ## Check style, types and import directions
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

clean: ## Remove .venv and build/; the cache of tools and simulators stays
	rm -rf .venv build dist *.egg-info .hypothesis .import_linter_cache .pytest_cache .ruff_cache
