function __mnnconv_complete
    set -l word (commandline -ct)
    set -l lines (mnnconv --complete (commandline -opc) "$word" 2>/dev/null)
    if test "$lines[1]" = :files
        complete -C "__mnnconv_takes_files $word" # a command without rules gets fish's own completion of files
    else
        string join \n -- $lines
    end
end
for program in mnnconv mnnconvert mnn_convert mnnquant
    complete -c $program -f -a '(__mnnconv_complete)'
end
