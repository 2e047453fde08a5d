// Prints two of the SGX model's counters. See tests/guest-init/src/counters.rs.
#include <cpuid.h>
#include <stdio.h>

static unsigned counter(unsigned number) {
    unsigned low, signature, unused, high;
    __cpuid_count(0x40005300, number, low, signature, unused, high);
    return low;
}

int main(void) { printf("edbgrd %u\npage_ins %u\n", counter(5), counter(6)); }
