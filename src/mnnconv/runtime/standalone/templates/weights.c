/* The packed weights, as constants. The assembler copies them in, as a compiler would take minutes over an array. */
#define TEXT_(name) #name
#define TEXT(name) TEXT_(name)
#define SYMBOL TEXT(__USER_LABEL_PREFIX__) "mnn_model_weights"

#if defined(__APPLE__)
#define SECTION ".section __TEXT,__const\n.private_extern " SYMBOL
#elif defined(_WIN32)
#define SECTION ".section .rdata,\"dr\""
#else
#define SECTION ".section .rodata\n.hidden " SYMBOL
#endif

__asm__(SECTION "\n"
        ".globl " SYMBOL "\n"
        ".balign 64\n"
        SYMBOL ":\n"
        ".incbin \"mnn_model.bin\"\n"
        ".byte 0\n"
        ".text\n");
