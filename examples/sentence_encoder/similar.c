/* Prints how close in meaning each sentence is to the first. export.py says how to build it.
 * The tokenizer is WordPiece for ASCII text; a service would use the model's own. */
#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"

enum { WIDTH = ENCODER_LONG_OUTPUT0_DIM0, MOST_TOKENS = ENCODER_LONG_INPUT0_DIM0 };

static const struct {
    int length;
    int (*run)(const void *const *, void *const *, void *);
} encoders[] = {
    {ENCODER_SHORT_INPUT0_DIM0, encoder_short_run},
    {ENCODER_MEDIUM_INPUT0_DIM0, encoder_medium_run},
    {ENCODER_LONG_INPUT0_DIM0, encoder_long_run},
};

static char pieces[1 << 15][64];
static int piece_count;

static void fail(const char *message) {
    fprintf(stderr, "similar: %s\n", message);
    exit(1);
}

static int find(const char *piece) {
    for (int id = 0; id < piece_count; id++)
        if (!strcmp(pieces[id], piece)) return id;
    return -1;
}

/* Appends the longest pieces that spell a word, and returns the new count. */
static int add_word(const char *word, int length, int32_t *ids, int count) {
    for (int start = 0, first = count; start < length && count < MOST_TOKENS - 1;) {
        int end = length, id = -1;
        for (; end > start; end--) {
            char piece[64];
            snprintf(piece, sizeof piece, "%s%.*s", start ? "##" : "", end - start, word + start);
            if ((id = find(piece)) >= 0) break;
        }
        if (id < 0) return ids[first] = find("[UNK]"), first + 1;
        ids[count++] = id;
        start = end;
    }
    return count;
}

static int tokenize(char *text, int32_t *ids) {
    int count = 0;
    ids[count++] = find("[CLS]");
    for (char *c = text; *c; c++) *c = (char)tolower((unsigned char)*c);
    while (*text) {
        int length = 0;
        while (text[length] && !isspace((unsigned char)text[length]) && !ispunct((unsigned char)text[length]))
            length++;
        length += !length;
        if (!isspace((unsigned char)*text)) count = add_word(text, length, ids, count);
        text += length;
    }
    ids[count++] = find("[SEP]");
    return count;
}

/* Runs the shortest encoder that the sentence fits. */
static int32_t embed(char *sentence, float *vector) {
    static _Alignas(64) char scratch[ENCODER_SCRATCH_BYTES];
    int32_t ids[MOST_TOKENS] = {0}, count = tokenize(sentence, ids);
    int chosen = 0;
    while (encoders[chosen].length < count) chosen++;
    if (encoders[chosen].run((const void *[]){ids, &count}, (void *[]){vector}, scratch))
        fail("this CPU lacks instructions that the encoder uses");
    return count;
}

int main(int argc, char **argv) {
    if (argc < 4) fail("give vocab.txt, a sentence, and others to compare with it");
    FILE *vocabulary = fopen(argv[1], "r");
    if (!vocabulary) fail("cannot open the vocabulary");
    while (piece_count < 1 << 15 && fscanf(vocabulary, "%63s", pieces[piece_count]) == 1) piece_count++;
    fclose(vocabulary);

    float first[WIDTH], other[WIDTH];
    embed(argv[2], first);
    for (int n = 3; n < argc; n++) {
        int32_t count = embed(argv[n], other);
        float cosine = 0;
        for (int i = 0; i < WIDTH; i++) cosine += first[i] * other[i];
        printf("%6.3f  %3d tokens  %.60s\n", cosine, (int)count, argv[n]);
    }
}
