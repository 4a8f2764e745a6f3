_mnnconv() {
  local -a lines
  lines=(${(f)"$(mnnconv --complete "${(@)words[1,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
  if [[ $lines[1] == :files ]]; then
    compset -P '*='
    _files
  else
    lines=("${(@)lines//$'\t'/:}")
    _describe value lines -M 'm:{a-z}={A-Z}'
  fi
}
compdef _mnnconv mnnconv mnnconvert mnn_convert mnnquant
