// Two peaks on a slope by Ceres's TinySolver, with a hand-written Jacobian and errors.
#include <ceres/tiny_solver.h>

constexpr int N = 8, M = 256;

struct Peaks {
  using Scalar = double;
  enum { NUM_RESIDUALS = M, NUM_PARAMETERS = N };
  const double *x, *y;

  bool operator()(const double* __restrict p, double* __restrict r, double* __restrict J) const {
    alignas(64) double u[2][M], shape[2][M];
    for (int k = 0; k < 2; k++) {
      const double centre = p[3 * k + 1], inverse = 1 / p[3 * k + 2];
      for (int i = 0; i < M; i++) {
        u[k][i] = (x[i] - centre) * inverse;
        shape[k][i] = std::exp(-0.5 * u[k][i] * u[k][i]);
      }
    }
    for (int i = 0; i < M; i++)
      r[i] = p[0] * shape[0][i] + p[3] * shape[1][i] + p[6] + p[7] * x[i] - y[i];
    if (!J) return true;
    for (int k = 0; k < 2; k++) {
      const double ratio = p[3 * k] / p[3 * k + 2];
      double* columns = J + 3 * k * M;
      for (int i = 0; i < M; i++) {
        columns[i] = shape[k][i];
        columns[M + i] = ratio * shape[k][i] * u[k][i];
        columns[2 * M + i] = ratio * shape[k][i] * u[k][i] * u[k][i];
      }
    }
    for (int i = 0; i < M; i++) J[6 * M + i] = 1, J[7 * M + i] = x[i];
    return true;
  }
};

// `values` holds the starts on entry.
extern "C" void fit(long rows, const double* x, const double* y, double* values, double* errors) {
  using Vector = Eigen::Matrix<double, N, 1>;
  ceres::TinySolver<Peaks> solver;
  solver.options.function_tolerance = 1e-10;
  for (long row = 0; row < rows; row++) {
    const Peaks peaks{x, y + row * M};
    Vector p(values + row * N);
    solver.Solve(peaks, &p);
    Eigen::Matrix<double, M, N> J;
    Eigen::Matrix<double, M, 1> r;
    peaks(p.data(), r.data(), J.data());
    const Vector variances = (J.transpose() * J).inverse().diagonal() * r.squaredNorm() / (M - N);
    Vector::Map(values + row * N) = p;
    Vector::Map(errors + row * N) = variances.cwiseSqrt();
  }
}
