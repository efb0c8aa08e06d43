// What the tests of the GPU's host code share. They run on ffi/simulator, under sanitizers.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "cuda/device.h"

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

template <class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

// Runs `scenario(XLA's stream)` several times, with each of these streams in turn the slow one. A
// missing wait then lets another stream overtake it.
template <class Scenario>
void with_each_slow(std::initializer_list<cudaStream_t> side_streams, Scenario scenario) {
  SimulatedStream xla;
  std::vector<cudaStream_t> streams = side_streams;
  streams.push_back(&xla);
  for (const cudaStream_t slow : streams) {
    slow->delay_us = 2000;
    scenario(&xla);
    slow->delay_us = 0;
  }
}

void test_devices();
void test_updates();
void test_transfers();
