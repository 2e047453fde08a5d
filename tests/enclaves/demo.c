/* The demo: a small confidential service. It decrypts a batch of salaries, finds their median,
 * and seals a reply. The cipher's key is no secret; this code is here to be profiled. */
#include "workload.h"

typedef unsigned int u32;

enum { BLOCK = 16, RECORDS = 32 * BLOCK, REPLY = 8 * BLOCK };

static inline __attribute__((always_inline)) void mix(u32 *x, int sum, int add, int turn, int bits)
{
    x[sum] += x[add];
    x[turn] ^= x[sum];
    x[turn] = x[turn] << bits | x[turn] >> (32 - bits);
}

static inline __attribute__((always_inline)) void quarter_round(u32 *x, int a, int b, int c, int d)
{
    mix(x, a, b, d, 16);
    mix(x, c, d, b, 12);
    mix(x, a, b, d, 8);
    mix(x, c, d, b, 7);
}

static FRAME void chacha20_block(const u32 *input, u32 *output)
{
    for (int i = 0; i < BLOCK; i++)
        output[i] = input[i];
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < 4; i++)
            quarter_round(output, i, 4 + i, 8 + i, 12 + i);
        for (int i = 0; i < 4; i++)
            quarter_round(output, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4);
    }
    for (int i = 0; i < BLOCK; i++)
        output[i] += input[i];
}

static FRAME void apply_keystream(u32 *data, int words, u32 nonce)
{
    u32 input[BLOCK], stream[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        input[i] = nonce + 0x9e3779b9 * i;
    for (int start = 0; start < words; start += BLOCK) {
        input[12]++;
        chacha20_block(input, stream);
        for (int i = 0; i < BLOCK; i++)
            data[start + i] ^= stream[i];
    }
}

static FRAME u32 crc32(const u32 *data, int words)
{
    u32 crc = ~0u;
    for (int i = 0; i < words; i++) {
        crc ^= data[i];
        for (int bit = 0; bit < 32; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static FRAME void sift_down(u32 *heap, int parent, int count)
{
    u32 value = heap[parent];
    for (int child; (child = 2 * parent + 1) < count; parent = child) {
        if (child + 1 < count && heap[child + 1] > heap[child])
            child++;
        if (heap[child] <= value)
            break;
        heap[parent] = heap[child];
    }
    heap[parent] = value;
}

static FRAME void sort_records(u32 *records, int count)
{
    for (int parent = count / 2 - 1; parent >= 0; parent--)
        sift_down(records, parent, count);
    while (--count > 0) {
        u32 largest = records[0];
        records[0] = records[count];
        records[count] = largest;
        sift_down(records, 0, count);
    }
}

static FRAME void decrypt_request(u32 *records, u32 nonce)
{
    for (int i = 0; i < RECORDS; i++)
        records[i] = i;
    apply_keystream(records, RECORDS, nonce);
}

static FRAME u32 median_salary(u32 *records)
{
    sort_records(records, RECORDS);
    return records[RECORDS / 2];
}

static FRAME u32 seal_reply(u32 answer, u32 nonce)
{
    u32 reply[REPLY];
    for (int i = 0; i < REPLY; i++)
        reply[i] = answer;
    apply_keystream(reply, REPLY, ~nonce);
    return crc32(reply, REPLY);
}

static FRAME u32 serve_request(u32 nonce)
{
    u32 records[RECORDS];
    decrypt_request(records, nonce);
    return seal_reply(median_salary(records), nonce);
}

FRAME void demo(struct run *run)
{
    run->state += serve_request(random_below(run, 1 << 24));
}
