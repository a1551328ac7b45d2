app_name: afnlab
header: ""
footer: ""
template: ${usage:}
