/* Runs the tests of the named files, or those named themselves, and prints the name of each that passes.
 *
 *   c-tests rucx|ucx NAME...
 *
 * The first word says which library must be loaded. On UCX only the portable tests run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <unistd.h>

#include "harness.h"

static struct test {
    const char *file, *name;
    void (*body)(void);
    bool portable;
} tests[256], *running;
static size_t test_count;

static void *kept[1024];
static size_t kept_count;

void add_test(const char *file, const char *name, void (*body)(void), bool portable)
{
    CHECK(test_count < sizeof tests / sizeof *tests);
    tests[test_count++] = (struct test){basename(file), name, body, portable};
}

void fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: %s failed: ", basename(file), line, running ? running->name : "start-up");
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _exit(1);
}

void check_eq(const char *file, int line, const char *what, long long found, long long expected)
{
    if (found != expected) fail(file, line, "%s is %lld, not %lld", what, found, expected);
}

void *zeroes(size_t size)
{
    CHECK(kept_count < sizeof kept / sizeof *kept);
    return kept[kept_count++] = calloc(1, size + !size);
}

/* A pattern repeats after so many bytes: a prime, so that no block size divides it. */
enum { PERIOD = 251 };

void *pattern(size_t size, int seed)
{
    unsigned char *bytes = zeroes(size);
    for (size_t i = 0; i < size && i < PERIOD; i++) bytes[i] = i + seed;
    for (size_t done = PERIOD; done < size; done *= 2)
        memcpy(bytes + done, bytes, done < size - done ? done : size - done);
    return bytes;
}

bool has_pattern(const void *memory, size_t size, int seed)
{
    const unsigned char *bytes = memory;
    for (size_t i = 0; i < size && i < PERIOD; i++)
        if (bytes[i] != (unsigned char)(i + seed)) return false;
    return size <= PERIOD || memcmp(bytes + PERIOD, bytes, size - PERIOD) == 0;
}

FILE *begin_text(void)
{
    return tmpfile();
}

char *end_text(FILE *stream)
{
    size_t length = ftell(stream);
    char *text = zeroes(length + 1);
    rewind(stream);
    CHECK_EQ(fread(text, 1, length, stream), length);
    fclose(stream);
    return text;
}

static void run(struct test *test)
{
    running = test;
    seen = (seen_t){0};
    alarm(300);
    test->body();
    close_side(&a);
    close_side(&b);
    while (kept_count) free(kept[--kept_count]);
    printf("ok %s\n", test->name);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    CHECK(argc > 2);
    bool on_rucx = !strcmp(argv[1], "rucx");
    CHECK_EQ(dlsym(RTLD_DEFAULT, "rucx_memory_unmapped") != NULL, on_rucx);
    for (char **name = argv + 2; *name; name++) {
        int named = 0;
        for (struct test *test = tests; test < tests + test_count; test++) {
            if (strcmp(test->file, *name) && strcmp(test->name, *name)) continue;
            named++;
            if (on_rucx || test->portable) run(test);
        }
        if (!named) fail(__FILE__, __LINE__, "there is no test or file %s", *name);
    }
    return 0;
}
