"""Turns the results of steps, and aborts, into the outputs that frontends get."""

from collections import defaultdict
from collections.abc import Iterable
from math import isnan

from appliance.protocol.output import FinishReason, Output
from appliance.protocol.plan import NO_TOKEN, REJECTED, Plan, PrerequisiteError, StepResult
from appliance.scheduler.rows import Rows
from appliance.scheduler.sequence import Sequence
from appliance.scheduler.sequence_table import SequenceTable
from appliance.scheduler.speculation import DraftPlanner

OutputsByFrontend = dict[int, list[Output]]


class OutputProcessor:
    """Appends sampled tokens to their sequences, ends those that are done, and reports both."""

    def __init__(self, sequences: SequenceTable, draft_planner: DraftPlanner | None) -> None:
        self._sequences = sequences
        self._draft_planner = draft_planner
        self._outputs: defaultdict[int, list[Output]] = defaultdict(list)

    def take(self) -> OutputsByFrontend:
        """The outputs since the last call."""
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def report_admission(self, sequence: Sequence) -> None:
        self._report(sequence, Output(sequence.id, [], sequence.num_cached_tokens, admitted=True))

    def abort(self, sequence_id: int, error: PrerequisiteError | None = None) -> None:
        """Ends a sequence, as aborted or with an error. An unknown id is ignored."""
        sequence = self._sequences.unfinished.get(sequence_id)
        if not sequence:
            return
        output = Output(sequence.id, [], sequence.num_cached_tokens, FinishReason.ABORT)
        if error:
            output.finish = FinishReason.ERROR
            output.error = str(error)
            output.is_refusal = error.is_refusal
            output.is_partners = error.is_partners
        self._report(sequence, output)

    def abort_all(self, sequence_ids: Iterable[int]) -> None:
        # Later samples go first, or each of them would be queued in turn to compute the prompt.
        for sequence_id in sorted(sequence_ids, reverse=True):
            self.abort(sequence_id)

    def process(self, plan: Plan, rows: Rows, result: StepResult) -> int:
        """Takes in one step's result, and returns the number of tokens that it generated."""
        has_only_tokens = not (
            result.logprobs
            or result.prompt_logprobs
            or plan.hidden_state_spans
            or plan.routed_expert_spans
            or plan.draft_tokens
        )
        outputs = self._outputs
        num_generated = 0
        columns = zip(rows, plan.query_lens, result.tokens, strict=True)
        for row, (sequence, query_len, token) in enumerate(columns):
            if sequence is None:
                continue
            num_computed = sequence.num_computed_tokens + query_len
            sequence.num_computed_tokens = num_computed
            if (
                has_only_tokens
                and sequence.num_prefill_tokens < num_computed < sequence.max_computed_tokens
                and not sequence.is_finished
                and token != NO_TOKEN
                and token not in sequence.stop_ids
            ):
                # Nearly every row is such a decode, so it is written out here to save the calls.
                sequence.tokens.append(token)
                sequence.account.served += sequence.token_cost
                output = Output(sequence.id, [token], sequence.num_cached_tokens)
                output.preemptions = sequence.num_preemptions
                outputs[sequence.request.frontend].append(output)
                num_generated += 1
            else:
                drafts = plan.draft_tokens.get(row, [])
                num_generated += self._process_row(sequence, row, drafts, result)
        return num_generated

    def _process_row(
        self, sequence: Sequence, row: int, drafts: list[int], result: StepResult
    ) -> int:
        num_accepted = self._verify_drafts(sequence, row, drafts, result)
        if sequence.is_finished:
            return 0
        output = Output(sequence.id, [], sequence.num_cached_tokens, drafts=len(drafts))
        output.preemptions = sequence.num_preemptions
        if sequence.num_computed_tokens >= sequence.num_prefill_tokens:
            self._sequences.release_siblings(sequence)
            for token in result.tokens[row : row + 1 + num_accepted]:
                output.finish = sequence.append(token, output.tokens)
                if output.finish:
                    break
        _add_details(output, row, result)
        if _has_nan(output):
            output = Output(sequence.id, [], sequence.num_cached_tokens, FinishReason.ERROR)
        if not output.tokens:  # A chunk of the prompt is reported too, so that it can be charged.
            output.prompt_tokens = min(sequence.num_computed_tokens, len(sequence.request.prompt))
        self._report(sequence, output)
        return len(output.tokens)

    def _verify_drafts(
        self, sequence: Sequence, row: int, drafts: list[int], result: StepResult
    ) -> int:
        """Takes back the rejected draft tokens, and returns the number of accepted ones."""
        if not drafts:
            return 0
        num_rejected = result.tokens[row + 1 : row + 1 + len(drafts)].count(REJECTED)
        num_accepted = len(drafts) - num_rejected
        sequence.num_scheduled_tokens -= num_rejected
        sequence.num_computed_tokens += num_accepted
        assert self._draft_planner
        self._draft_planner.record_result(sequence, drafts, num_accepted)
        return num_accepted

    def _report(self, sequence: Sequence, output: Output) -> None:
        """Queues an output. The last one also ends its sequence."""
        self._outputs[sequence.request.frontend].append(output)
        if output.finish:
            num_computed = max(sequence.num_computed_tokens, sequence.peak_computed_tokens)
            output.prompt_tokens = min(num_computed, len(sequence.request.prompt))
            output.preemptions = sequence.num_preemptions
            self._sequences.finish(sequence)


def _add_details(output: Output, row: int, result: StepResult) -> None:
    """Adds what the request asked for beside its tokens."""
    output.prompt_logprobs = result.prompt_logprobs.get(row)
    output.hidden = result.hidden_states.get(row, b"")
    output.routed_experts = result.routed_experts.get(row, b"")
    first = result.logprobs.get(row)
    if first and output.tokens:
        output.logprobs = [result.logprobs[row + index] for index in range(len(output.tokens))]
    elif first and output.finish and first.requested_logprobs:
        output.logprobs = [first]  # Tokens that a request names get theirs even with no output.


def _has_nan(output: Output) -> bool:
    positions = (output.logprobs or []) + (output.prompt_logprobs or [])
    return any(isnan(position.logprob) for position in positions)
