/* A word with bit `n` set, and one with the `n` bits below it set. */
#define UCS_BIT(n) (1ul << (n))
#define UCS_MASK(n) ((n) < 64 ? UCS_BIT((n) % 64) - 1 : ~0ul)

/* Brackets for declarations that have C linkage. */
#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif
