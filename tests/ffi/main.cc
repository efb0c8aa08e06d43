#include "simulation.h"

int main() {
  test_transfers();
  test_updates();
  test_devices();
}
