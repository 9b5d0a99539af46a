// tanh as a custom Function, for ctx_saved_data.py.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

using namespace torch::autograd;

struct Squash : Function<Squash> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, bool fixed) {
    auto y = x.tanh();
    if (fixed) ctx->save_for_backward({y});
    else ctx->saved_data["y"] = y;
    return y;
  }
  static variable_list backward(AutogradContext* ctx, variable_list upstream) {
    auto y = ctx->saved_data.count("y") ? ctx->saved_data["y"].toTensor() : ctx->get_saved_variables()[0];
    return {upstream[0].mul(y.square().neg().add(1)), at::Tensor()};
  }
};

TORCH_LIBRARY(leakguard_example, library) {
  library.def("squash", [](at::Tensor x, bool fixed) { return Squash::apply(x, fixed); });
}
