_mnnconv() {
  local line
  COMPREPLY=()
  while IFS= read -r line; do
    if [[ $line == :files ]]; then
      compopt -o default 2>/dev/null || { # bash 3 has no compopt
        while IFS= read -r line; do COMPREPLY+=("$line"); done < <(compgen -f -- "$2")
      }
    else
      line=${line%%$'\t'*}
      COMPREPLY+=("${line#*=}")
    fi
  done < <(mnnconv --complete "${COMP_WORDS[@]:0:COMP_CWORD+1}" 2>/dev/null)
}
complete -F _mnnconv mnnconv mnnconvert mnn_convert mnnquant
