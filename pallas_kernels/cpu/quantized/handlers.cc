// The quantised product as an XLA custom call. matmul/quantized/cpu.py checks the shapes and dtypes that it gets.
#include "../parallel.h"
#include "product.h"

namespace ffi = xla::ffi;
using namespace quantized;

extern "C" const bool pagejax_has_int8_products = Int8Products::kExists;

namespace {

Converter ConverterOf(ffi::DataType dtype) {
  return dtype == ffi::F32    ? Convert<float>
         : dtype == ffi::BF16 ? Convert<BFloat16>
         : dtype == ffi::F16  ? Convert<Float16>
                              : Convert<E8M0>;
}

template <typename Tasks>
void RunTasks(ffi::ThreadPool& pool, Product product) {
  const Tasks tasks(std::move(product));
  const int64_t row_bytes = tasks.weight.row_words * 4, count = tasks.num_to_prepare();
  ParallelFor(pool, count, count * row_bytes * 8 / kWorkPerThread, [&](int64_t token) { tasks.Prepare(token); });
  ParallelFor(pool, tasks.num_tasks(), tasks.num_tokens() * tasks.weight.num_rows * row_bytes / kWorkPerThread, tasks);
}

template <typename Format>
auto Runner(bool is_16_bit) {
  return is_16_bit ? RunTasks<FloatProduct<Format, PairProducts::kExists>> : RunTasks<FloatProduct<Format>>;
}

// `optional` has int8 zero points, int32 group sizes, both or neither.
ffi::Error QuantizedCall(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer scales,
                         ffi::RemainingArgs optional, ffi::Result<ffi::Buffer<ffi::F32>> out,
                         std::string_view kind, int64_t group_rows, int64_t group_words, bool is_16_bit) {
  const auto shape = values.dimensions();
  Weight weight{static_cast<const float*>(values.untyped_data()), scales.untyped_data()};
  weight.convert_scales = ConverterOf(scales.element_type());
  weight.num_experts = shape.size() == 3 ? shape.front() : 1;
  weight.num_rows = shape[shape.size() - 2];
  weight.row_words = shape.back() / 4;
  weight.group_rows = group_rows;
  weight.group_words = group_words;
  weight.num_groups = scales.dimensions().back();

  const int32_t num_tokens = x.dimensions()[0], *group_sizes = &num_tokens;
  for (size_t i = 0; i < optional.size(); ++i) {
    const ffi::AnyBuffer array = *optional.get<ffi::AnyBuffer>(i);
    if (array.element_type() == ffi::S8) weight.zero_points = array.typed_data<int8_t>();
    if (array.element_type() == ffi::S32) group_sizes = array.typed_data<int32_t>();
  }
  Product product{weight, CutIntoRuns(group_sizes, weight.num_experts, num_tokens),
                  static_cast<const float*>(x.untyped_data()), out->typed_data()};
  std::fill(product.out + product.num_tokens() * weight.num_rows, product.out + out->element_count(), 0.f);

  const auto run = x.element_type() == ffi::S8 ? RunTasks<IntegerProduct>
                   : kind == "int8"            ? Runner<Int8>(is_16_bit)
                   : kind == "int4"            ? Runner<Int4>(is_16_bit)
                   : kind == "fp8"             ? RunTasks<FloatProduct<Fp8>>
                                               : Runner<Fp4>(is_16_bit);
  run(pool, std::move(product));
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagejax_quantized, QuantizedCall,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<std::string_view>("kind")
                                  .Attr<int64_t>("group_rows")
                                  .Attr<int64_t>("group_words")
                                  .Attr<bool>("is_16_bit"));
