// Cuts a product into tasks, and gives each to the kernel that suits its number of tokens.
#pragma once

#include <numeric>
#include <optional>

#include "panels.h"
#include "streams.h"

namespace quantized {

// Nobody has checked the sizes. Wrong ones give a wrong answer, but stay inside the arrays.
inline std::vector<Run> CutIntoRuns(const int32_t* group_sizes, int64_t num_experts, int64_t num_tokens) {
  std::vector<Run> runs;
  for (int64_t expert = 0, token = 0; expert < num_experts; ++expert) {
    const int64_t end = std::clamp<int64_t>(token + group_sizes[expert], token, num_tokens);
    for (; token < end; token += runs.back().num_tokens) {
      runs.push_back({expert, token, std::min<int64_t>(end - token, Panels::kMaxTokens)});
    }
  }
  return runs;
}

struct Product {
  Weight weight;
  std::vector<Run> runs;
  const float* x;  // [tokens, depth]; for integers, words of four
  float* out;      // [tokens, num_rows]

  int64_t tasks_per_run() const { return CeilDiv(weight.num_rows, kTaskRows); }
  int64_t num_tasks() const { return runs.size() * tasks_per_run(); }
  int64_t num_tokens() const { return runs.empty() ? 0 : runs.back().first_token + runs.back().num_tokens; }
};

// Each product first calls Prepare for `num_to_prepare()` tokens, and then runs its tasks.
template <typename Format, bool kInPairs = false>
class FloatProduct : public Product {
 public:
  explicit FloatProduct(Product product) : Product(std::move(product)), streams_(weight, runs, x) {
    if (kInPairs && !streams_.ServesAll() && Paired::SpanWords(weight)) paired_.emplace(weight, num_tokens());
  }

  int64_t num_to_prepare() const { return paired_ ? num_tokens() : 0; }
  void Prepare(int64_t token) const { paired_->Set(token, x + token * weight.row_words * Format::kPerWord); }

  void operator()(int64_t task) const {
    const int64_t run = task / tasks_per_run();
    task %= tasks_per_run();
    if (streams_.Serves(run)) return streams_.Multiply(runs[run], run, task, out);
    Panels panels(weight, runs[run], task);
    if constexpr (kInPairs) {
      if (paired_) return panels.Multiply<Format>(*paired_, out);
    }
    panels.Multiply<Format>(x, out);
  }

 private:
  using Paired = PairedInputs<Format::kPerWord>;
  const Streams<Format, kInPairs> streams_;
  std::optional<Paired> paired_;
};

class IntegerProduct : public Product {
 public:
  explicit IntegerProduct(Product product) : Product(std::move(product)), input_sums_(new int32_t[num_tokens()]) {}

  int64_t num_to_prepare() const { return num_tokens(); }
  void Prepare(int64_t token) const {
    const auto* inputs = reinterpret_cast<const int8_t*>(x + token * weight.row_words);
    input_sums_[token] = std::accumulate(inputs, inputs + weight.row_words * Int8::kPerWord, 0);
  }

  void operator()(int64_t task) const {
    Panels(weight, runs[task / tasks_per_run()], task % tasks_per_run())
        .MultiplyIntegers(x, input_sums_.get(), out);
  }

 private:
  const std::unique_ptr<int32_t[]> input_sums_;
};

}  // namespace quantized
