// Poisson fits of a round Gaussian on a floor, by Levenberg-Marquardt with Fisher scoring (Laurence
// and Chromy, 2010), with hand-written derivatives and errors from the Hessian.
#include <algorithm>
#include <cmath>

constexpr int N = 5, SIDE = 5, PIXELS = SIDE * SIDE, ROOM = 32, MAX_STEPS = 200;
constexpr double TOLERANCE = 1e-8;  // the squared distance to the minimum, in standard errors

struct Grid {
  alignas(64) double x[ROOM] = {}, y[ROOM] = {}, used[ROOM] = {};
  constexpr Grid() {
    for (int i = 0; i < PIXELS; i++) x[i] = i % SIDE, y[i] = i / SIDE, used[i] = 1;
  }
};
constexpr Grid GRID;

// The values are the volume, x, y, sigma and the floor.
struct Point {
  double p[N], cost, gradient[N], curvature[N][N];

  template <bool is_exact>
  void evaluate(const double* __restrict counts) {
    alignas(64) double J[N][ROOM], slope[ROOM], weight[ROOM], u[ROOM], v[ROOM];
    const double volume = p[0], x = p[1], y = p[2], inverse = 1 / p[3], floor = p[4];
    double total = 0;
    for (int i = 0; i < ROOM; i++) {
      u[i] = (GRID.x[i] - x) * inverse, v[i] = (GRID.y[i] - y) * inverse;
      const double square = u[i] * u[i] + v[i] * v[i];
      const double shape = std::exp(-square / 2) * inverse * inverse / (2 * M_PI);
      const double spot = volume * shape, mean = spot + floor, reciprocal = 1 / mean;
      J[0][i] = shape, J[1][i] = spot * u[i] * inverse, J[2][i] = spot * v[i] * inverse;
      J[3][i] = spot * (square - 2) * inverse, J[4][i] = 1;
      total += GRID.used[i] * (mean - counts[i] * std::log(mean));
      slope[i] = GRID.used[i] * (1 - counts[i] * reciprocal);
      weight[i] = GRID.used[i] * reciprocal * (is_exact ? counts[i] * reciprocal : 1);
    }
    cost = total;
    for (int a = 0; a < N; a++) {
      double sum = 0;
      for (int i = 0; i < ROOM; i++) sum += slope[i] * J[a][i];
      gradient[a] = sum;
      for (int b = 0; b <= a; b++) {
        sum = 0;
        for (int i = 0; i < ROOM; i++) sum += weight[i] * J[a][i] * J[b][i];
        curvature[a][b] = sum;
      }
    }
    if (!is_exact) return;
    for (int a = 1; a < 4; a++) curvature[a][0] += gradient[a] / volume;
    for (int i = 0; i < PIXELS; i++) {
      const double k = slope[i] * volume * J[0][i] * inverse * inverse;
      const double square = u[i] * u[i] + v[i] * v[i];
      curvature[1][1] += k * (u[i] * u[i] - 1), curvature[2][2] += k * (v[i] * v[i] - 1);
      curvature[2][1] += k * u[i] * v[i], curvature[3][3] += k * (square * (square - 7) + 6);
      curvature[3][1] += k * u[i] * (square - 4), curvature[3][2] += k * v[i] * (square - 4);
    }
  }
};

struct Cholesky {
  double L[N][N], inverse[N];

  Cholesky(const double (&matrix)[N][N], double damping) {
#pragma GCC unroll 5
    for (int a = 0; a < N; a++)
#pragma GCC unroll 5
      for (int b = 0; b <= a; b++) {
        double sum = matrix[a][b] * (a == b ? 1 + damping : 1);
        for (int k = 0; k < b; k++) sum -= L[a][k] * L[b][k];
        if (a == b) inverse[a] = 1 / std::sqrt(sum);
        else L[a][b] = sum * inverse[b];
      }
  }

  // Solves with the triangle in place, and gives the square of the result.
  double forward(double* x) const {
    double square = 0;
    for (int a = 0; a < N; a++) {
      for (int k = 0; k < a; k++) x[a] -= L[a][k] * x[k];
      x[a] *= inverse[a], square += x[a] * x[a];
    }
    return square;
  }

  void backward(double* x) const {
    for (int a = N - 1; a >= 0; a--) {
      for (int k = a + 1; k < N; k++) x[a] -= L[k][a] * x[k];
      x[a] *= inverse[a];
    }
  }
};

// From the moments above the lowest pixel.
static Point guess(const double* counts) {
  const double floor = std::max(*std::min_element(counts, counts + PIXELS), 0.5);
  double volume = 0, x = 0, y = 0, square = 0;
  for (int i = 0; i < PIXELS; i++) {
    const double above = std::max(counts[i] - floor, 0.0);
    volume += above, x += above * GRID.x[i], y += above * GRID.y[i];
    square += above * (GRID.x[i] * GRID.x[i] + GRID.y[i] * GRID.y[i]);
  }
  x /= volume, y /= volume;
  return {{volume, x, y, std::sqrt((square / volume - x * x - y * y) / 2), floor}};
}

extern "C" void fit(long rows, const double* spots, double* values, double* errors) {
  for (long row = 0; row < rows; row++) {
    alignas(64) double counts[ROOM] = {};
    std::copy_n(spots + row * PIXELS, PIXELS, counts);
    Point best = guess(counts), trial;
    best.evaluate<false>(counts);
    double damping = 1e-3;
    for (int steps = 0; steps < MAX_STEPS; steps++) {
      const Cholesky factor(best.curvature, damping);
      double step[N];
      std::copy_n(best.gradient, N, step);
      if (factor.forward(step) < TOLERANCE) break;
      factor.backward(step);
      for (int a = 0; a < N; a++) trial.p[a] = best.p[a] - step[a];
      const bool is_inside = trial.p[0] > 0 && trial.p[3] > 0 && trial.p[4] > 0;
      if (is_inside) trial.evaluate<false>(counts);
      if (is_inside && trial.cost <= best.cost) best = trial, damping /= 10;
      else damping *= 10;
    }
    best.evaluate<true>(counts);
    const Cholesky factor(best.curvature, 0);
    for (int a = 0; a < N; a++) {
      double unit[N] = {};
      unit[a] = 1;
      values[row * N + a] = best.p[a], errors[row * N + a] = std::sqrt(factor.forward(unit));
    }
  }
}
