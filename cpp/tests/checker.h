// What the parts of the sweep share: it picks cases, runs them on each back end, and keeps score.

#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include "tests/arrays.h"
#include "tests/sweep.h"

namespace bfc::tests {

class Checker {
 public:
  Checker(const std::vector<Backend>& backends, const Options& options)
      : backends_(backends), options_(options), counts_(backends.size()) {}

  // Both start a case of about this many multiply-adds or elements, and return whether to go on
  // with it. A light sweep samples the first kind, which come in great numbers.
  bool BeginOneOfMany(double work, bool always = false);
  bool Begin(double work);

  void Check(const Problem& problem, std::initializer_list<Result*> results);
  bool Report() const;

  // Seeded for each case, so that a case is the same in a light sweep as in the full one.
  Random random{0};

 private:
  // What is wrong with a back end's results, or nothing.
  std::string Try(size_t backend, const Problem& problem, std::initializer_list<Result*> results);

  const std::vector<Backend>& backends_;
  const Options options_;
  std::vector<std::array<int, std::variant_size_v<Problem>>> counts_;
  int case_ = 0, passed_ = 0, failed_ = 0;
  double work_ = 0;
};

void SweepAttention(Checker&);
void SweepDense(Checker&);
void SweepInt8(Checker&);
void SweepQuantized(Checker&);
void SweepChannelwise(Checker&);
void SweepCache(Checker&);
void SweepConvolutions(Checker&);
void SweepRows(Checker&);
void SweepScaled(Checker&);
void SweepStrided(Checker&);
void SweepValues(Checker&);

}  // namespace bfc::tests
