// How a pass of any loss ends on the CPU.
#pragma once

#include "core/loss.h"
#include "cpu/parallel.h"

namespace pg::cpu {

template <class Loss>
Outcome outcome_of(const Loss& problem, Conclusion conclusion, int threads) {
  Outcome outcome{conclusion.verdict, conclusion.subject, {}};
  outcome.findings.clear();
  if (!conclusion.needs_findings()) return outcome;
  const Evidence evidence = problem.evidence(conclusion.subject);
  outcome.findings = describe_in_parts(evidence.extent, threads, [&](int64_t begin, int64_t count) {
    Findings findings;
    findings.clear();
    for (int64_t index = begin; index < begin + count; ++index) {
      const Exhibit exhibit = problem.template exhibit<ScalarMath>(conclusion.subject, index);
      if (!exhibit.address) continue;
      const uint64_t bits = load_value_bits(exhibit.address, evidence.dtype);
      if (findings.tally.add(bits, format_of(evidence.dtype), evidence.predicate, findings))
        findings.locate({exhibit.position, bits});
    }
    return findings;
  });
  return outcome;
}

template <class Loss>
Outcome finish_class_loss(const Loss& problem, const Totals& totals, int threads) {
  const double weight_sum = problem.needs_weight_sum(totals) ? problem.sum_weights(0, 1) : 0;
  problem.store(totals, weight_sum);
  return outcome_of(problem, problem.conclude(totals, weight_sum), threads);
}

}  // namespace pg::cpu
