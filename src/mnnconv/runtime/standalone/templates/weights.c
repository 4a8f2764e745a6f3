/* The packed weights, as constants. The assembler copies them in, as a compiler would take minutes over an array. */
#define TEXT_(name) #name
#define TEXT(name) TEXT_(name)
#define SYMBOL TEXT(__USER_LABEL_PREFIX__) "mnn_model_weights"

#if defined(__APPLE__)
#define SECTION ".section __TEXT,__const\n.private_extern " SYMBOL
#elif defined(_WIN32)
#define SECTION ".section .rdata,\"dr\""
#else
#define SECTION ".section .mnn_weights,\"a\"\n.hidden " SYMBOL
#endif

/* Linux can map a file in huge pages if it starts on one. That pads the program by megabytes, so it is for large
   weights only. */
#if defined(__linux__) && !defined(__ANDROID__) && @WEIGHT_BYTES@ > (64 << 20)
#define ALIGNMENT "2097152"
#else
#define ALIGNMENT "64"
#endif

__asm__(SECTION "\n"
        ".globl " SYMBOL "\n"
        ".balign " ALIGNMENT "\n"
        SYMBOL ":\n"
        ".incbin \"mnn_model.bin\"\n"
        ".byte 0\n"
        ".text\n");
