/* What the test programs share: a fatal check, and payloads that betray any misplaced byte. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(claim)                                                           \
    do {                                                                       \
        if (!(claim)) {                                                        \
            fprintf(stderr, "%s:%d: false: %s\n", __FILE__, __LINE__, #claim); \
            exit(1);                                                           \
        }                                                                      \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static inline uint8_t pattern(uint32_t seed, size_t offset)
{
    return ((offset + 1) * 2654435761u + seed * 2246822519u) >> 17;
}

static inline void fill(uint8_t *bytes, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = pattern(seed, i);
}

static inline int holds(const uint8_t *bytes, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++) {
        if (bytes[i] != pattern(seed, i)) {
            fprintf(stderr, "byte %zu of %zu is %u, not %u\n", i, length, bytes[i], pattern(seed, i));
            return 0;
        }
    }
    return 1;
}

static inline uint8_t *allocate(size_t length)
{
    uint8_t *bytes = calloc(length + 1, 1);
    CHECK(bytes);
    return bytes;
}
