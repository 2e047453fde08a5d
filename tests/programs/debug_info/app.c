#include "work.h"

int repeat(void (*work)(int), int len);

int main(int count, char **arguments) { return repeat(middle, 99 + count) + !arguments; }
