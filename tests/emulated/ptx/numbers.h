// A register is 64 bits. These read them as floats and back, and do what C has no operator for.
#include <math.h>
#include <stdint.h>

#define REINTERPRET(from, to, value) (((union { from a; to b; }){.a = (value)}).b)
#define from_f16(bits) ((float)REINTERPRET(uint16_t, _Float16, bits))
#define from_bf16(bits) REINTERPRET(uint32_t, float, (uint32_t)(bits) << 16)
#define from_f32(bits) REINTERPRET(uint32_t, float, bits)
#define from_f64(bits) REINTERPRET(uint64_t, double, bits)
#define to_f16(value) REINTERPRET(_Float16, uint16_t, value)
#define to_f32(value) REINTERPRET(float, uint32_t, value)
#define to_f64(value) REINTERPRET(double, uint64_t, value)

static inline uint16_t to_bf16(float value) {
  uint32_t bits = to_f32(value);
  return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // ties to even
}

static inline __int128 saturated(double value, __int128 least, __int128 most) {
  return isnan(value) ? 0 : value <= least ? least : value >= most ? most : (__int128)value;
}

// Each nibble of `choices` picks one of eight bytes, or with its top bit that byte's sign.
static inline uint32_t permuted(uint64_t bytes, uint32_t choices) {
  uint32_t result = 0;
  for (int place = 0; place < 4; place++, choices >>= 4) {
    int8_t byte = bytes >> 8 * (choices & 7);
    result |= (uint32_t)(uint8_t)(choices & 8 ? byte >> 7 : byte) << 8 * place;
  }
  return result;
}
