// Cuts a product into tasks, and gives each to the kernel that suits its number of tokens.
#pragma once

#include <numeric>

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

template <typename Format>
class FloatProduct : public Product {
 public:
  explicit FloatProduct(Product product) : Product(std::move(product)), streams_(weight, runs, x) {}

  void operator()(int64_t task) const {
    const int64_t run = task / tasks_per_run();
    task %= tasks_per_run();
    if (streams_.Serves(run)) return streams_.Multiply(runs[run], run, task, out);
    Panels(weight, runs[run], task).template Multiply<Format>(x, out);
  }

 private:
  const Streams<Format> streams_;
};

class IntegerProduct : public Product {
 public:
  explicit IntegerProduct(Product product) : Product(std::move(product)), input_sums_(num_tokens()) {
    const int64_t depth = weight.row_words * Int8::kPerWord;
    const auto* inputs = reinterpret_cast<const int8_t*>(x);
    for (int32_t& sum : input_sums_) sum = std::accumulate(inputs, inputs + depth, 0), inputs += depth;
  }

  void operator()(int64_t task) const {
    Panels(weight, runs[task / tasks_per_run()], task % tasks_per_run())
        .MultiplyIntegers(x, input_sums_.data(), out);
  }

 private:
  std::vector<int32_t> input_sums_;
};

}  // namespace quantized
