// The kernels as XLA custom calls. calls.py checks the shapes and dtypes that they get.
#include "attention.h"
#include "attention_many_heads.h"
#include "grouped.h"
#include "linear.h"
#include "low_rank.h"
#include "parallel.h"
#include "recurrent.h"

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

namespace {

template <typename Weight>
void RunLinear(ffi::ThreadPool& pool, const F32& x, const ffi::AnyBuffer& weight, float* out) {
  const auto* weights = static_cast<const Weight*>(weight.untyped_data());
  const auto shape = weight.dimensions();
  const Linear<Weight> linear{x.typed_data(), weights, out, x.dimensions()[0], shape[0], shape[1]};
  ParallelFor(pool, linear.num_tasks(), linear.num_tokens * weight.element_count() / kWorkPerThread, linear);
}

ffi::Error LinearCall(ffi::ThreadPool pool, F32 x, ffi::AnyBuffer weight, ffi::Result<F32> out) {
  const auto run = weight.element_type() == ffi::F32 ? RunLinear<float> : RunLinear<BFloat16>;
  run(pool, x, weight, out->typed_data());
  return ffi::Error::Success();
}

template <typename Weight>
void RunGrouped(ffi::ThreadPool& pool, const F32& x, const ffi::AnyBuffer& weights, const S32& sizes, F32& out) {
  const auto shape = weights.dimensions();
  const auto* matrices = static_cast<const Weight*>(weights.untyped_data());
  Grouped<Weight> grouped{x.typed_data(), matrices, out.typed_data(), shape[1], shape[2]};
  grouped.Plan(sizes.typed_data(), shape[0], x.dimensions()[0]);
  std::fill_n(out.typed_data(), out.element_count(), 0.f);
  ParallelFor(pool, grouped.num_tasks(), out.element_count() * shape[1] / kWorkPerThread, grouped);
}

ffi::Error GroupedCall(ffi::ThreadPool pool, F32 x, ffi::AnyBuffer weights, S32 sizes, ffi::Result<F32> out) {
  const auto run = weights.element_type() == ffi::F32 ? RunGrouped<float> : RunGrouped<BFloat16>;
  run(pool, x, weights, sizes, *out);
  return ffi::Error::Success();
}

template <typename Weight>
void RunLowRank(ffi::ThreadPool& pool, const F32& x, const S32& slots, const S32& ranks, const ffi::AnyBuffer& a,
                const ffi::RemainingArgs& bs, F32& y) {
  const int64_t num_parts = bs.size(), max_rank = a.dimensions()[2], depth = a.dimensions()[3];
  LowRank<Weight> kernel{x.typed_data(), y.typed_data(), depth, y.dimensions()[1]};
  kernel.Sort(slots.typed_data(), slots.element_count(), a.dimensions()[0]);
  for (int64_t part = 0, column = 0; part < num_parts; ++part) {
    const ffi::AnyBuffer b = *bs.get<ffi::AnyBuffer>(part);
    const int64_t width = b.dimensions()[2];
    kernel.Plan(slots.typed_data(), [&](int64_t slot) -> typename LowRank<Weight>::Task {
      return {static_cast<const Weight*>(a.untyped_data()) + (slot * num_parts + part) * max_rank * depth,
              static_cast<const Weight*>(b.untyped_data()) + slot * max_rank * width,
              std::min<int64_t>(ranks.typed_data()[slot * num_parts + part], max_rank), column, width};
    });
    column += width;
  }
  if (!kernel.tasks.empty()) ParallelFor(pool, kernel.tasks.size(), kernel.work / kWorkPerThread, kernel);
}

// The first argument is `y`, which aliases the result.
ffi::Error LowRankCall(ffi::ThreadPool pool, F32, F32 x, S32 slots, S32 ranks, ffi::AnyBuffer a,
                       ffi::RemainingArgs bs, ffi::Result<F32> y) {
  const auto run = a.element_type() == ffi::F32 ? RunLowRank<float> : RunLowRank<BFloat16>;
  run(pool, x, slots, ranks, a, bs, *y);
  return ffi::Error::Success();
}

template <typename Stored>
void Attend(ffi::ThreadPool& pool, const AttentionProblem& problem, const std::vector<Tile>& tiles,
            int64_t max_threads) {
  const bool has_many = ManyHeadsAttention<Stored>::Serves(problem);
  const int64_t parts = has_many ? ManyHeadsAttention<Stored>::CountParts(problem) : problem.num_kv_heads;
  ParallelFor(pool, tiles.size() * parts, max_threads, [&](int64_t task) {
    if (has_many) return ManyHeadsAttention<Stored>(problem, tiles[task / parts], task % parts).Run();
    TileAttention<Stored>(problem, tiles[task / parts], task % parts).Run();
  });
}

// `cache` is K and V and then any scales of theirs, or those of K alone if it is a latent.
ffi::Error AttentionCall(ffi::ThreadPool pool, F32 q, F32 sinks, S32 page_table, S32 kv_lens, S32 query_starts,
                         S32 num_seqs, ffi::RemainingArgs cache, ffi::Result<F32> out, int64_t page_size,
                         bool is_latent, bool is_fp8, int64_t sliding_window, float soft_cap) {
  const size_t num_arrays = is_latent ? 1 : 2;
  const ffi::AnyBuffer k = *cache.get<ffi::AnyBuffer>(0);
  AttentionProblem problem{};
  problem.q = q.typed_data();
  problem.sinks = sinks.typed_data();
  problem.k = k.untyped_data();
  problem.v = cache.get<ffi::AnyBuffer>(num_arrays - 1)->untyped_data();
  if (cache.size() > num_arrays) {
    problem.k_scales = cache.get<F32>(num_arrays)->typed_data();
    problem.v_scales = cache.get<F32>(cache.size() - 1)->typed_data();
  }
  problem.page_table = page_table.typed_data();
  problem.out = out->typed_data();
  problem.num_heads = q.dimensions()[1];
  problem.num_kv_heads = k.dimensions()[1] / page_size;
  problem.head_dim = q.dimensions()[2];
  problem.value_dim = out->dimensions()[2];
  problem.num_pages = k.dimensions()[0];
  problem.page_size = page_size;
  problem.max_pages = page_table.dimensions()[1];
  problem.sliding_window = sliding_window;
  problem.soft_cap = soft_cap;

  const int64_t num_live = std::min<int64_t>(*num_seqs.typed_data(), kv_lens.element_count());
  const std::vector<Tile> tiles = CutIntoTiles(kv_lens.typed_data(), query_starts.typed_data(), num_live,
                                               q.dimensions()[0], problem.max_pages * page_size);
  int64_t work = 0;
  for (const Tile& tile : tiles) {
    work += tile.num_tokens * std::min(tile.first_position + tile.num_tokens, sliding_window);
  }
  work *= 2 * problem.num_heads * problem.head_dim;

  std::fill_n(problem.out, out->element_count(), 0.f);
  const auto attend = is_fp8                         ? Attend<CachedFloat8>
                      : k.element_type() == ffi::F32 ? Attend<float>
                      : k.element_type() == ffi::F16 ? Attend<Float16>
                      : k.element_type() == ffi::S8  ? Attend<int8_t>
                                                     : Attend<BFloat16>;
  attend(pool, problem, tiles, work / kWorkPerThread);
  return ffi::Error::Success();
}

// Runs `kernel` on each sequence of `plan` that has tokens, after clearing `out`. Its pool aliases a result.
template <typename Kernel>
ffi::Error Recur(ffi::ThreadPool& threads, const S32& plan, F32& out, int64_t work_per_token, const Kernel& kernel) {
  std::vector<Run> runs;
  int64_t work = 0;
  for (const int32_t* row = plan.typed_data(); row < plan.typed_data() + plan.element_count(); row += 4) {
    if (row[1] <= row[0]) continue;
    runs.push_back({row[0], row[1], row[2], row[3]});
    work += (row[1] - row[0]) * work_per_token;
  }
  std::fill_n(out.typed_data(), out.element_count(), 0.f);
  const int64_t parts = kernel.tasks_per_run();
  ParallelFor(threads, runs.size() * parts, work / kWorkPerThread,
              [&](int64_t task) { kernel(runs[task / parts], task % parts); });
  return ffi::Error::Success();
}

ffi::Error ConvolutionCall(ffi::ThreadPool threads, F32, S32 plan, F32 x, F32 weight, ffi::Result<F32> out,
                           ffi::Result<F32> pool) {
  const Convolution kernel{x.typed_data(),    weight.typed_data(), pool->typed_data(),
                           out->typed_data(), x.dimensions()[1],   pool->dimensions()[1]};
  return Recur(threads, plan, *out, weight.element_count(), kernel);
}

ffi::Error DeltaRuleCall(ffi::ThreadPool threads, F32, S32 plan, F32 q, F32 k, F32 v, F32 log_decay, F32 beta,
                         ffi::Result<F32> out, ffi::Result<F32> pool) {
  const auto keys = k.dimensions(), values = v.dimensions();
  const DeltaRule kernel{q.typed_data(),    k.typed_data(),     v.typed_data(),    log_decay.typed_data(),
                         beta.typed_data(), pool->typed_data(), out->typed_data(), keys[1],
                         values[1],         keys[2],            values[2]};
  return Recur(threads, plan, *out, values[1] * values[2] * keys[2], kernel);
}

// The pool and the plan come first, and the results are the output and the pool.
auto BindRecurrence() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<S32>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagejax_convolution, ConvolutionCall,
                              BindRecurrence().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagejax_delta_rule, DeltaRuleCall,
    BindRecurrence().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagejax_linear, LinearCall,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<ffi::AnyBuffer>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagejax_grouped, GroupedCall,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<ffi::AnyBuffer>().Arg<S32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagejax_low_rank, LowRankCall,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagejax_attention, AttentionCall,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .RemainingArgs()
                                  .Ret<F32>()
                                  .Attr<int64_t>("page_size")
                                  .Attr<bool>("is_latent")
                                  .Attr<bool>("is_fp8")
                                  .Attr<int64_t>("sliding_window")
                                  .Attr<float>("soft_cap"));
