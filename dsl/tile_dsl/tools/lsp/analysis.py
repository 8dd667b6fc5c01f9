"""A worker's job: evaluates one kernel, and answers first with its problems and then with its details."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from types import FrameType
from typing import Any

from tile_dsl.backends.cuda.pipeline import schedule
from tile_dsl.frontend.names import parameter_names
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.library.fingerprints import digest
from tile_dsl.targets.selection import requested_target
from tile_dsl.tools.explanation import explain_plan, explain_program, saving_notes
from tile_dsl.tools.lsp import details
from tile_dsl.tools.lsp.answers import Answer, Details, Problem, Question
from tile_dsl.tools.lsp.comments import OPTIONS, Word, read_comments
from tile_dsl.tools.lsp.evaluation.arguments import Arguments, value_of
from tile_dsl.tools.lsp.evaluation.calls import Calls
from tile_dsl.tools.lsp.evaluation.gpu import described_gpu
from tile_dsl.tools.lsp.evaluation.guard import without_effects
from tile_dsl.tools.lsp.evaluation.modules import Evaluation, Project
from tile_dsl.tools.lsp.evaluation.slicing import RESULT, Scope, isolate
from tile_dsl.tools.lsp.evaluation.subjects import FormulaSubject, trace_kernel
from tile_dsl.tools.lsp.failures import is_assertion, out_of_time, problem_of
from tile_dsl.tools.lsp.problems import Placer
from tile_dsl.tools.subject import Subject, cuda_target


class Analysis:
    def __init__(self, question: Question, send: Callable[[Answer], None]) -> None:
        self._question, self._send = question, send
        self._project, self._calls = Project(question.source.path), Calls(question.source.tree)
        self._placer = Placer(question, self._project.sources)
        self._answer, self._arguments = Answer(), Arguments({})

    def run(self) -> None:
        try:
            self._answer = Answer(fingerprint=self._fingerprint())
            if self._answer.fingerprint != self._question.known:
                self._analyse()
        except BaseException as error:
            self._answer = replace(self._answer, fingerprint=None)  # the cause may be outside the file
            self._fail(problem_of(self._project.cause_of(error), self._question, self._placer, self._arguments))

    def give_up(self, frame: FrameType | None) -> None:
        """Answers that time ran out, at the line that was running."""
        message = out_of_time(self._question.settings.time_limit)
        self._fail(self._placer.problem("Warning", message, self._placer.of_frame(frame)))

    def _update(self, **changes: Any) -> None:
        imported = tuple(self._project.changed_at.items())
        self._answer = replace(self._answer, defaults=self._arguments.as_words, imported=imported, **changes)
        self._send(self._answer)

    def _fail(self, problem: Problem) -> None:
        self._update(problems=(*self._answer.problems, problem), details=self._answer.details or Details())

    @cached_property
    def _words(self) -> dict[str, Word]:
        return read_comments(self._question.source, self._question.kernel)

    @cached_property
    def _scope(self) -> Scope:
        return isolate(self._question.source.tree, self._question.kernel, self._words)

    def _fingerprint(self) -> str:
        """Of all that the answer depends on in this file, with its positions."""
        mentioned = (name for word in self._words.values() for name in re.findall(r"\w+", word.text))
        chosen, _ = self._scope.select([RESULT, *mentioned])
        statements = [ast.dump(top.pruned(chosen), include_attributes=True) for top in self._scope.top if top in chosen]
        called = [self._calls.arguments(function) for function in self._question.kernel.functions]
        return digest(repr((statements, self._words, called, self._question.settings)))

    def _analyse(self) -> None:
        asked = self._words.get("--target")
        try:
            target = cuda_target(asked.text if asked else self._question.settings.target, None)
        except TileError as error:
            raise TileError(error.message, asked and asked.location, error.remedy) from None
        os.environ["TILE_TARGET"] = str(target) if asked else self._question.settings.target
        with without_effects(self._project.sources), described_gpu(target):
            subject = self._trace(self._project.open(self._question.source, self._scope))
        self._update()
        if not self._question.builds:
            return
        found = Details()
        parts = self._of_formula(subject) if isinstance(subject, FormulaSubject) else self._of_program(subject)
        for part in parts:
            self._update(details=(found := found + part))

    def _trace(self, evaluation: Evaluation) -> Subject | FormulaSubject:
        # A comment may also give a constant of the file, whose own statement is then not run.
        parameters = {name for function in self._question.kernel.functions for name in parameter_names(function)}
        evaluation.given = (self._scope.select([RESULT])[1] & self._words.keys()) - parameters
        given = {}
        for name, word in self._words.items():
            given[name] = value_of(name, word, evaluation)
            evaluation.names |= {name: given[name]} if name in evaluation.given else {}
        evaluation.provide([RESULT])
        if RESULT in evaluation.failures:
            raise evaluation.failures[RESULT]
        subject = self._attempts(evaluation.names.get(RESULT), given)
        for name in self._arguments.unused.keys() - evaluation.given - parameters:
            if not self._words[name].is_shared:
                what = "is for a per-thread kernel" if name in OPTIONS else "is no parameter, size or constant of it"
                problem = self._placer.problem("Warning", f"`{name}` {what}.", self._words[name].location)
                self._answer = replace(self._answer, problems=(*self._answer.problems, problem))
        return subject

    def _attempts(self, made: Any, given: dict[str, Any]) -> Subject | FormulaSubject:
        """Smaller defaults get a turn, unless the program is wrong: sizes that happen to be equal could hide that."""
        try:
            return self._attempt(made, Arguments(given))
        except Exception as error:
            first = self._arguments
            if isinstance(error, MemoryError) or (isinstance(error, ProgramError) and not is_assertion(error)):
                raise
            try:
                return self._attempt(made, Arguments(given, is_second=True))
            except Exception:
                self._arguments = first
                raise error from None

    def _attempt(self, made: Any, arguments: Arguments) -> Subject | FormulaSubject:
        """Scheduling is part of it, as that refuses tiles which are too large."""
        self._arguments = arguments
        subject = trace_kernel(made, self._question.kernel, self._calls, arguments)
        remarks = []
        if isinstance(subject, Subject) and self._is_for_cuda(subject) and not subject.open_target(self._asked):
            target = subject.cuda_target(self._asked)
            for launch in subject.program.launches:
                context = schedule(subject.program, launch, target, subject.assumptions(target)).context
                remarks += [(remark.location, remark.message) for remark in context.remarks]
                remarks += context.unpipelined.items()
        problems = (self._placer.problem("Hint", message, location) for location, message in remarks)
        self._answer = replace(self._answer, problems=tuple(problems))
        return subject

    @property
    def _asked(self) -> str | None:
        return self._arguments.given.get("--target")

    def _is_for_cuda(self, subject: Subject) -> bool:
        own = requested_target(subject.kernel._target)
        return bool(self._asked) or own is None or own.kind in ("auto", "cuda", "emulator")

    def _of_program(self, subject: Subject) -> Iterator[Details]:
        if self._is_for_cuda(subject):
            yield details.of_program(self._placer, explain_program(subject, self._asked), subject.program)
        else:
            yield details.of_declarations(self._placer, subject.program)

    def _of_formula(self, subject: FormulaSubject) -> Iterator[Details]:
        forward = details.of_plan(self._placer, explain_plan(subject.forward, subject.values, subject.target), "")
        yield details.of_outputs(self._question.kernel.node, subject.forward, subject.values) + forward
        try:
            root, plans, values = subject.kernel.plans((), {}, subject.target)
            backward = [explain_plan(plan, values, subject.target) for plan in plans[1:][-1:]]
        except TileError as error:
            yield Details(problems=(self._placer.of_error("Warning", error, "This concerns only the gradient."),))
            return
        for report in backward:
            report = replace(report, notes=(*report.notes, *saving_notes(root, plans[-1])))
            yield details.of_plan(self._placer, report, "backward")
        yield details.of_tile_source(root.formula.name, subject.kernel.listing(root, plans))
