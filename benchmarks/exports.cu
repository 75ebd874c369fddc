// A program that uses three exports. For each line of its input, such as `edges 1080 1920`, it writes the
// microseconds of a call in a loop and in a graph, as two doubles, and then the result's dense bytes.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "decoding.h"
#include "edges.h"
#include "prefill.h"

constexpr int ROUNDS = 7, CALLS = 20;
constexpr int BATCH = 8, HEADS = 32, KEY_HEADS = 8, LINE = 128 * 2;

void check(int status) {
  if (!status) return;
  fprintf(stderr, "%s\n", cudaGetErrorString(cudaError_t(status)));
  exit(1);
}

struct Rows {
  void* data;
  size_t bytes, count, pitch;

  Rows(size_t bytes, size_t count, bool is_pitched = false) : bytes(bytes), count(count), pitch(bytes) {
    check(is_pitched ? cudaMallocPitch(&data, &pitch, bytes, count) : cudaMalloc(&data, bytes * count));
  }
  ~Rows() { cudaFree(data); }

  void load(const char* values) {
    check(cudaMemcpy2D(data, pitch, values, bytes, bytes, count, cudaMemcpyHostToDevice));
  }
  void print() const {
    std::vector<char> dense(bytes * count);
    check(cudaMemcpy2D(dense.data(), bytes, data, pitch, bytes, count, cudaMemcpyDeviceToHost));
    std::cout.write(dense.data(), dense.size()).flush();
  }
};

double microseconds(const std::function<void()>& calls, cudaStream_t stream) {
  double times[ROUNDS];
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 3; ++i) calls();
    check(cudaStreamSynchronize(stream));
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times, times + ROUNDS);
  return times[ROUNDS / 2] / (3 * CALLS);
}

void report(const std::function<int(cudaStream_t)>& call, const Rows& result) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  check(cudaStreamCreate(&stream));
  const auto calls = [&] { for (int i = 0; i < CALLS; ++i) check(call(stream)); };
  const double in_loop = microseconds(calls, stream);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  calls();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&instance, graph));
  const double times[] = {in_loop, microseconds([&] { check(cudaGraphLaunch(instance, stream)); }, stream)};
  std::cout.write(reinterpret_cast<const char*>(times), sizeof times);
  result.print();
  cudaGraphExecDestroy(instance);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

int main(int, char** arguments) {
  std::ifstream file(arguments[1], std::ios::binary);
  const std::vector<char> values(std::istreambuf_iterator<char>(file), {});
  const float weights[] = {1 / 16.f, 4 / 16.f, 6 / 16.f, 4 / 16.f, 1 / 16.f};
  std::string name;
  for (int64_t n, width; std::cin >> name >> n;) {
    if (name == "edges" && std::cin >> width) {
      Rows image(width, n, true), strength(width * sizeof(float), n, true), taps(sizeof weights, 1);
      Rows scratch(edges_scratch_bytes(n, width), 1);
      image.load(values.data());
      taps.load(reinterpret_cast<const char*>(weights));
      report([&](cudaStream_t stream) {
        return edges((uint8_t*)image.data, image.pitch, (float*)taps.data, (float*)strength.data, strength.pitch,
                     n, width, scratch.data, stream);
      }, strength);
      continue;
    }
    const bool decodes = name == "decoding";
    const size_t queries = HEADS * (decodes ? BATCH : n), keys = KEY_HEADS * (decodes ? BATCH : 1) * n;
    Rows query(LINE, queries), key(LINE, keys), value(LINE, keys), y(LINE, queries);
    Rows scratch((decodes ? decoding_scratch_bytes : prefill_scratch_bytes)(n), 1);
    query.load(values.data());
    key.load(values.data() + LINE);
    value.load(values.data() + 2 * LINE);
    report([&](cudaStream_t stream) {
      return decodes ? decoding(query.data, key.data, LINE, value.data, LINE, y.data, n, 0, 0, scratch.data, stream)
                     : prefill(query.data, LINE, key.data, LINE, value.data, LINE, y.data, LINE, n, 0, 0, scratch.data, stream);
    }, y);
  }
}
