// The element-wise updates of training: the optimizers' formulas, and the scaling of gradients. The
// host and the GPU run this same code through util/elementwise.hpp. The structs are copied into
// kernels, so they must stay plain data.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "rankwise/half.hpp"

namespace rankwise::train {

/// One step of Sgd.
struct SgdUpdate {
  double rate;
  double momentum;
  double weight_decay;
  bool skipped = false;

  RANKWISE_ELEMENT bool skips() const { return skipped; }

  /// This overload is for a momentum above 0.
  template <class T>
  RANKWISE_ELEMENT void operator()(T& value, T gradient, T& velocity) const {
    velocity = T(momentum) * velocity + (gradient + T(weight_decay) * value);
    value -= T(rate) * velocity;
  }

  /// This overload is for a momentum of 0, where no velocity is kept.
  template <class T>
  RANKWISE_ELEMENT void operator()(T& value, T gradient) const {
    value -= T(rate) * (gradient + T(weight_decay) * value);
  }
};

/// One step of AdamW. Below, t is the number of the step, counted from 1.
struct AdamWUpdate {
  double beta1;
  double beta2;
  double epsilon;
  double kept;             ///< 1 - rate * weight_decay
  double step_size;        ///< rate / (1 - beta1^t)
  double root_correction;  ///< sqrt(1 - beta2^t)
  bool skipped = false;

  RANKWISE_ELEMENT bool skips() const { return skipped; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& value, T gradient, T& mean, T& square) const {
    mean = T(beta1) * mean + T(1 - beta1) * gradient;
    square = T(beta2) * square + T(1 - beta2) * gradient * gradient;
    value = T(kept) * value -
            T(step_size) * mean / (std::sqrt(square) / T(root_correction) + T(epsilon));
  }
};

/// Sets an element to -0, which is what an idle member contributes to a sum. Adding -0 changes no
/// bit of any sum, not even the sign of a zero.
struct MinusZero {
  static constexpr bool kOnlyWrites = true;

  RANKWISE_ELEMENT static bool skips() { return false; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& element) const {
    element = -T();
  }
};

/// Multiplies an element by `factor`.
struct Scale {
  double factor;

  RANKWISE_ELEMENT bool skips() const { return factor == 1; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& element) const {
    element = static_cast<T>(element * factor);
  }
};

/// Sets an element to `value`.
struct Fill {
  static constexpr bool kOnlyWrites = true;

  double value;

  RANKWISE_ELEMENT static bool skips() { return false; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& element) const {
    element = static_cast<T>(value);
  }
};

/// Divides a sum by its number of samples. The mean of no samples is zero. A negative number
/// marks an invalid step, and gives NaN.
struct Mean {
  static constexpr bool kTakesHalves = true;

  std::int64_t samples;

  RANKWISE_ELEMENT static bool skips() { return false; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& sum) const {
    using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
    constexpr Wide kNan = std::numeric_limits<Wide>::quiet_NaN();
    // It divides in every case, because GCC does not vectorise a division behind a condition.
    const Wide divisor = static_cast<Wide>(samples > 0 ? samples : 1) + (samples < 0 ? kNan : 0);
    sum = T(static_cast<Wide>(samples == 0 ? T() : sum) / divisor);
  }
};

/// Does the same, but leaves the sum unchanged.
struct MeanOf {
  static constexpr bool kOnlyWrites = true;

  std::int64_t samples;

  RANKWISE_ELEMENT static bool skips() { return false; }

  template <class T>
  RANKWISE_ELEMENT void operator()(T& mean, T sum) const {
    Mean{samples}(sum);
    mean = sum;
  }
};

}  // namespace rankwise::train
